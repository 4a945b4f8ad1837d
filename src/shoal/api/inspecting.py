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
    """Analyses a recording, and writes one self-contained HTML page.

    Args:
        recording: What `record` wrote.
        out: A new file for the page.
        decode: The variable for tuning and decoding.
        event: The variable to average around. By default, `reward`.
        agent: Whose activity.
        export: A folder for each figure as PDF and SVG, each table as LaTeX, and their numbers as CSV.

    Returns:
        The page's path.

    Example:
        >>> shoal.inspect(recording, "pole.html").exists()
        True
    """
    write_all(activity_page.render(Path(recording), check_new(out), decode, event, agent, export_folder(export)))
    return Path(out)
