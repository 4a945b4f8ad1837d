"""`inspect`: a page of analyses of a recording."""

from collections.abc import Sequence
from pathlib import Path

from shoal.storage.outputs import check_new, export_folder, write_all
from shoal.studies.activity import page
from shoal.studies.activity.dynamics import FixedPoints
from shoal.studies.activity.variables import Variable, VariableLike


def inspect(
    recording: str | Path,
    out: str | Path,
    *,
    decode: VariableLike = "action",
    event: VariableLike | None = None,
    variables: Sequence[VariableLike] = (),
    agent: int = 0,
    export: str | Path | None = None,
    fixed_points: FixedPoints | None = None,
) -> Path:
    """Analyses a recording, and writes one self-contained HTML page.

    Args:
        recording: What `record` wrote.
        out: A new file for the page.
        decode: The variable for tuning and decoding.
        event: The variable to average around. By default, `reward`.
        variables: Those to screen beside `decode`. By default, the action, reward, and small infos and observations.
        agent: Whose activity.
        export: A folder for each figure as PDF and SVG, each table as LaTeX, and their numbers as CSV.
        fixed_points: What `fixed_points` found for this network and agent, to draw among the trajectories.

    Returns:
        The page's path.

    Example:
        >>> shoal.inspect(recording, "pole.html").exists()
        True
    """
    screened = [variables] if isinstance(variables, str | Variable) or callable(variables) else list(variables)
    write_all(
        page.render(
            Path(recording), check_new(out), decode, event, screened, agent, export_folder(export), fixed_points
        )
    )
    return Path(out)
