"""`report`: a comparison of runs. It reads only their logs and settings, so no run need be trusted."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from shoal.analysis import comparison, grouping, pages
from shoal.api.outputs import check_new, export_folder
from shoal.errors import unknown


class Report(NamedTuple):
    path: Path
    tables: dict[str, list[dict[str, str]]]
    """The page's tables, by title."""
    notes: list[str]


def report(
    runs: str | Path | Iterable[str | Path],
    out: str | Path,
    *,
    metric: str = "eval/return",
    export: str | Path | None = None,
    marl_eval: str | Path | None = None,
) -> Report:
    """Writes one self-contained HTML page. `metric` is a key of `metrics.jsonl`, whose `eval/` may be left out.

    `export` is a folder for each figure as PDF and its numbers as CSV, and `marl_eval` a JSON file for that tool.
    """
    for path in filter(None, (out, marl_eval)):
        check_new(Path(path))
    found, notes = grouping.find_runs([runs] if isinstance(runs, str | Path) else runs)
    logged = sorted({key for run in found for line in run.metrics for key, value in line.items() if value is not None})
    metric = f"eval/{metric}" if f"eval/{metric}" in logged else metric
    if metric not in logged:
        raise unknown("metric", metric, logged)
    lacking = [run for run in found if not len(comparison.curve(run, metric)[0])]
    tasks, repeats = grouping.group([run for run in found if run not in lacking])
    notes += [f"{run.path} has no {metric}, and is left out." for run in lacking] + repeats
    with pages.style():
        sections = comparison.sections(tasks, metric)
        pages.write(Path(out), f"Comparison of {metric}", notes, sections, export_folder(export))
    if marl_eval:
        Path(marl_eval).write_text(json.dumps(comparison.marl_eval(tasks), indent=1), "utf-8")
    return Report(
        Path(out), {section.title: list(map(dict, section.table)) for section in sections if section.table}, notes
    )
