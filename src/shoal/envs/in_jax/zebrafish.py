"""The zebrafish's tasks by name. They are shoal's own kind of environment, and so need no adapter."""

from typing import Any

from shoal.support.errors import UsageError
from shoal.zebrafish import tasks


def make_zebrafish(task: str, options: dict[str, Any]) -> Any:
    if "task" in options:
        raise UsageError("The id names the task. Remove env.task.")
    return tasks.make(task, **options)
