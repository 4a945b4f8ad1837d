"""When a run has ended, and how far it is to the next multiple of an interval."""

import math

from shoal.settings.sections import Config
from shoal.storage.run import RunFolder
from shoal.support.errors import UsageError


def has_ended(config: Config, step: int, episodes: int) -> bool:
    """Whether a seed that has come this far is to train no more. The loop and `resume` both ask here."""
    return step >= config.steps or episodes >= (config.episodes or math.inf)


def is_complete(folder: RunFolder, config: Config) -> bool:
    """Whether the folder has a summary, written at a point where a run with these settings ends."""
    summary = folder.summary()
    if summary is None:
        return False
    if not isinstance(summary.get("final"), dict) or not {"step", "episodes"} <= summary["final"].keys():
        raise UsageError(f"{folder.path / 'summary.json'} is damaged. Remove it, and resume the run to write another.")
    return has_ended(config, summary["final"]["step"], summary["final"]["episodes"])


def next_multiple(count: int, interval: int | None) -> int:
    assert interval
    return (count // interval + 1) * interval
