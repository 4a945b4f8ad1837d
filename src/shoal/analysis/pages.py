"""Self-contained HTML pages of figures and tables. Everything that users named is escaped."""

import base64
import csv
import gc
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

_STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@]")
_FIGURES_BETWEEN_COLLECTIONS = 16


@dataclass
class Section:
    name: str
    """Its anchor, and the stem of its exported files."""
    title: str
    caption: str
    figure: Figure | None = None
    numbers: Sequence[Mapping[str, Any]] = ()
    """Rows for its CSV file."""
    table: Sequence[Mapping[str, str]] = field(default_factory=list)
    """Rows that the page shows."""


@contextmanager
def style() -> Iterator[None]:
    """Figures must be both made and saved inside this."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield


def _saved(figure: Figure, **options: Any) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, **options)
    return image.getvalue()


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front. Numbers stay as they are."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    text, headings = io.StringIO(newline=""), list(rows[0])
    writer = csv.writer(text)
    writer.writerow(map(_inert, headings))
    writer.writerows([_inert(row[heading]) for heading in headings] for row in rows)
    return text.getvalue().encode()


def render(
    out: Path, title: str, facts: Sequence[str], sections: Iterable[Section], export: Path | None
) -> tuple[list[tuple[Path, bytes]], dict[str, list[dict[str, str]]]]:
    """The files to write, and the page's tables by title. Sections are drawn one at a time, and then let go."""
    outputs, shown, tables = [], [], {}
    for section in sections:
        png = None
        if export and section.numbers:
            outputs.append((export / f"{section.name}.csv", _csv(section.numbers)))
        if section.figure:
            png = base64.b64encode(_saved(section.figure, format="png", dpi=150)).decode()
            if export:
                outputs.append((export / f"{section.name}.pdf", _saved(section.figure, format="pdf")))
        if section.table:
            tables[section.title] = list(map(dict, section.table))
        shown.append((replace(section, figure=None, numbers=()), png))
        if len(shown) % _FIGURES_BETWEEN_COLLECTIONS == 0:
            gc.collect()  # A figure is a cycle of references, which holds megabytes of pixels.
    template = files("shoal.analysis").joinpath("page.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(title=title, facts=facts, sections=shown)
    return [*outputs, (out, page.encode(errors="replace"))], tables
