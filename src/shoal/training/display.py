"""Progress on standard error: a bar on a terminal, and elsewhere one line for each evaluation."""

import sys
from collections.abc import Mapping
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from shoal.support.console import say


class Display:
    def __init__(self, total: int, step: int, shown: bool) -> None:
        self._shown, self._warned = shown, set[str]()
        self._bar = Progress(
            BarColumn(),
            TextColumn("{task.completed:,.0f}/{task.total:,.0f} steps"),
            TextColumn("return {task.fields[score]}"),
            TextColumn("{task.fields[speed]}"),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            disable=not (shown and sys.stderr.isatty()),
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=total, completed=step, score="-", speed="compiling")

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def warn(self, warnings: Mapping[str, str], seed: int | None) -> None:
        """Of each kind once, however many seeds show it."""
        for kind in sorted(warnings.keys() - self._warned) if self._shown else ():
            self._warned.add(kind)
            say(f"Warning: {'' if seed is None else f'on seed {seed}, '}{warnings[kind]}")

    def advanced(self, step: int, speed: float) -> None:
        self._bar.update(self._task, completed=step, speed=f"{speed:,.0f} steps/s")

    def evaluated(self, step: int, score: float, speed: float) -> None:
        self._bar.update(self._task, score=f"{score:.4g}")
        if self._shown and self._bar.disable:
            say(f"step {step:>12,}   return {score:<10.4g} {speed:>12,.0f} steps/s")
