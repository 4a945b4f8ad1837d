"""Progress on standard error: a bar on a terminal, and elsewhere one line for each evaluation."""

import sys
from collections.abc import Mapping
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn

from shoal.support.console import say


class Bar:
    """It is drawn while it is entered, and only on a terminal."""

    def __init__(self, *columns: ProgressColumn, shown: bool = True) -> None:
        self._drawn = shown and sys.stderr.isatty()
        self._bar = Progress(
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
    def __init__(self, total: int, step: int, shown: bool) -> None:
        texts = ("{task.completed:,.0f}/{task.total:,.0f} steps", "return {task.fields[score]}", "{task.fields[speed]}")
        super().__init__(*map(TextColumn, texts), TimeRemainingColumn(), shown=shown)
        self._shown, self._warned = shown, set[str]()
        self._task = self._bar.add_task("", total=total, completed=step, score="-", speed="compiling")

    def warn(self, warnings: Mapping[str, str], seed: int | None) -> None:
        """Of each kind once, however many seeds show it."""
        for kind in sorted(warnings.keys() - self._warned) if self._shown else ():
            self._warned.add(kind)
            say(f"Warning: {'' if seed is None else f'on seed {seed}, '}{warnings[kind]}")

    def advanced(self, step: int, speed: float) -> None:
        self._bar.update(self._task, completed=step, speed=f"{speed:,.0f} steps/s")

    def evaluated(self, step: int, score: float, speed: float) -> None:
        self._bar.update(self._task, score=f"{score:.4g}")
        if self._shown and not self._drawn:
            say(f"step {step:>12,}   return {score:<10.4g} {speed:>12,.0f} steps/s")
