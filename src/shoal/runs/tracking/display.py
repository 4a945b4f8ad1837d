"""Progress on standard error: a bar on a terminal, and elsewhere one line for each evaluation."""

import sys
from collections.abc import Mapping
from typing import Self

import rich.progress
from rich.console import Console
from rich.progress import BarColumn, ProgressColumn, TextColumn, TimeRemainingColumn

from shoal.runs.tracking.progress import Progress
from shoal.settings.sections import Config
from shoal.support.console import say


class Bar:
    """A progress bar that is drawn while it is entered, and only on a terminal."""

    def __init__(self, *columns: ProgressColumn, shown: bool = True) -> None:
        self._drawn = shown and sys.stderr.isatty()
        self._bar = rich.progress.Progress(
            BarColumn(), *columns, console=Console(stderr=True), disable=not self._drawn, refresh_per_second=2
        )

    def __enter__(self) -> Self:
        if self._drawn:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn:
            self._bar.stop()


class Display(Bar):
    def __init__(self, config: Config, progress: Progress, shown: bool) -> None:
        self._unit = "episodes" if config.episodes else "steps"
        count = "{task.completed:,.0f}/{task.total:,.0f} " + self._unit
        texts = (count, "return {task.fields[score]}", "{task.fields[speed]}")
        super().__init__(*map(TextColumn, texts), TimeRemainingColumn(), shown=shown)
        self._shown, self._warned = shown, set[str]()
        total = config.episodes or config.steps
        self._task = self._bar.add_task("", total=total, completed=self._spent(progress), score="-", speed="compiling")

    def warn(self, warnings: Mapping[str, str], seed: int | None) -> None:
        """Prints each kind of warning once, however many seeds show it."""
        for kind in sorted(warnings.keys() - self._warned) if self._shown else ():
            self._warned.add(kind)
            say(f"Warning: {'' if seed is None else f'on seed {seed}, '}{warnings[kind]}")

    def _spent(self, progress: Progress) -> int:
        return progress.episodes if self._unit == "episodes" else progress.step

    def advanced(self, progress: Progress, speed: float) -> None:
        self._bar.update(self._task, completed=self._spent(progress), speed=f"{speed:,.0f} steps/s")

    def evaluated(self, step: int, score: float, speed: float) -> None:
        self._bar.update(self._task, score=f"{score:.4g}")
        if self._shown and not self._drawn:
            say(f"step {step:>12,}   return {score:<10.4g} {speed:>12,.0f} steps/s")
