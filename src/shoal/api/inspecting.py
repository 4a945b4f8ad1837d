"""`inspect`: a page of analyses of a recording."""

from pathlib import Path

from shoal.analysis import activity_page
from shoal.api.outputs import check_new, export_folder, write_all


def inspect(
    recording: str | Path,
    out: str | Path,
    *,
    decode: str = "action",
    event: str | None = None,
    agent: int = 0,
    export: str | Path | None = None,
) -> Path:
    """Writes one self-contained HTML page. `decode` is the variable for tuning and decoding, and `event` (by default
    `reward`) the one to average around. `export` is a folder for each figure as PDF and its numbers as CSV."""
    write_all(activity_page.render(Path(recording), check_new(out), decode, event, agent, export_folder(export)))
    return Path(out)
