"""Self-contained HTML pages of figures and tables. Everything that users named is escaped."""

import base64
import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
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


def _png(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=150)
    return base64.b64encode(image.getvalue()).decode()


def write(out: Path, title: str, facts: Sequence[str], sections: Sequence[Section], export: Path | None) -> None:
    template = files("shoal.analysis").joinpath("page.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(title=title, facts=facts, sections=sections, png=_png)
    for section in sections if export else ():
        assert export
        if section.figure:
            section.figure.savefig(export / f"{section.name}.pdf")
        if section.numbers:
            with (export / f"{section.name}.csv").open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, list(section.numbers[0]))
                writer.writeheader()
                writer.writerows(section.numbers)
    out.write_text(page, "utf-8")
