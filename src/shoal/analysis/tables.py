"""Rows as CSV and as LaTeX. In both, users' text stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pylatexenc.latexencode import UnicodeToLatexEncoder

Rows = Sequence[Mapping[str, Any]]
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@]")
_MINUS = re.compile(r"(?<![\w-])-(?=\d)")


class Best(str):
    """A cell that LaTeX sets in bold."""


def _inert(cell: Any) -> Any:
    """The cell, with an apostrophe in front if it is text that a spreadsheet would take for a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def as_csv(rows: Rows) -> bytes:
    text, headings = io.StringIO(newline=""), list(rows[0])
    writer = csv.writer(text)
    writer.writerow(map(_inert, headings))
    writer.writerows([_inert(row[heading]) for heading in headings] for row in rows)
    return text.getvalue().encode(errors="replace")


def as_latex(rows: Rows, caption: str) -> bytes:
    """A `tabular` for the booktabs package, to `\\input` in a table of your own."""
    encoder = UnicodeToLatexEncoder(unknown_char_policy="replace", unknown_char_warning=False)

    def cell(text: str) -> str:
        escaped = _MINUS.sub("$-$", encoder.unicode_to_latex(" ".join(text.split())))
        escaped = escaped.replace("|", r"\textbar{}").replace("--", "-{}-")
        # At the start of a row, a bracket or a star would be an argument of the command before it.
        return rf"\textbf{{{escaped}}}" if isinstance(text, Best) else re.sub(r"^([\[*(])", r"{\1}", escaped)

    heading, *body = (" & ".join(map(cell, cells)) + r" \\" for cells in (rows[0], *(row.values() for row in rows)))
    lines = [
        rf"% Needs \usepackage{{booktabs}}. {' '.join(caption.split())}",
        rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}",
        *(r"\toprule", heading, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
    ]
    return "\n".join([*lines, ""]).encode(errors="replace")
