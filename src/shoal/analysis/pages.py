"""Self-contained HTML pages of figures and tables. Everything that users named is escaped, and holds no path."""

import base64
import gc
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.text import Text

from shoal.analysis.tables import as_csv, as_latex
from shoal.support.sharing import without_paths

_STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
    "svg.fonttype": "none",  # So that the text can be edited.
}
_VECTOR = ("pdf", "svg")
_FIGURES_BETWEEN_COLLECTIONS = 16


@dataclass
class Section:
    name: str
    """The section's anchor, and the stem of its exported files."""
    title: str
    caption: str
    figure: Figure | None = None
    numbers: Sequence[Mapping[str, Any]] = ()
    """The rows of the exported CSV file."""
    table: Sequence[Mapping[str, str]] = field(default_factory=list)
    """The rows that the page shows, and those of the exported LaTeX file."""
    shown: bool = True
    """Whether the page shows the section. If not, it is only exported."""


@contextmanager
def style() -> Iterator[None]:
    """Applies the pages' Matplotlib style. Figures must be both made and saved inside it."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield


def shortened(text: str, most: int) -> str:
    """The text without paths, cut to `most` characters. The end stays, since that is where names differ."""
    text = without_paths(text)
    return text if len(text) <= most else f"...{text[3 - most :]}"


def _saved(figure: Figure, **options: Any) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, **options)
    return image.getvalue()


def _shareable(section: Section) -> Section:
    """The section with no absolute path in its words, its rows or its figure's labels."""
    for label in section.figure.findobj(Text) if section.figure else ():
        label.set_text(without_paths(label.get_text()))
    parts = ("title", "caption", "numbers", "table")
    return replace(section, **{part: without_paths(getattr(section, part)) for part in parts})


def render(
    out: Path, title: str, facts: Sequence[str], sections: Iterable[Section], export: Path | None
) -> tuple[list[tuple[Path, bytes]], dict[str, list[dict[str, str]]]]:
    """The files to write, and the page's tables by title. Sections are drawn one at a time, and then let go."""
    outputs, shown, tables = [], [], {}
    for section in map(_shareable, sections):
        png = None
        if export and section.numbers:
            outputs.append((export / f"{section.name}.csv", as_csv(section.numbers)))
        if export and section.table:
            outputs.append((export / f"{section.name}.tex", as_latex(section.table, section.caption)))
        if not section.shown:
            continue
        if section.figure:
            png = base64.b64encode(_saved(section.figure, format="png", dpi=150)).decode()
            if export:
                outputs += [
                    (export / f"{section.name}.{kind}", _saved(section.figure, format=kind)) for kind in _VECTOR
                ]
        if section.table:
            tables[section.title] = list(map(dict, section.table))
        shown.append((replace(section, figure=None, numbers=()), png))
        if len(shown) % _FIGURES_BETWEEN_COLLECTIONS == 0:
            gc.collect()  # A figure is a cycle of references, which holds megabytes of pixels.
    template = files("shoal.analysis").joinpath("page.html").read_text("utf-8")
    title, facts = without_paths([title, facts])
    page = jinja2.Template(template, autoescape=True).render(title=title, facts=facts, sections=shown)
    return [*outputs, (out, page.encode(errors="replace"))], tables
