"""The learning curve that is saved in every run folder."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np

from shoal.support.sharing import without_paths


def prepare() -> None:
    """Imports Matplotlib ahead of its use. That is slow, the more so when it first lists the fonts."""
    importlib.import_module("matplotlib.figure")


def save_learning_curve(metrics: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(6.4, 3.8))
    axes = figure.add_axes((0.12, 0.14, 0.85, 0.77))
    steps = [line["step"] for line in metrics]
    for key, label, style in (("train/return", "training", ":"), ("eval/return", "evaluation", "o-")):
        axes.plot(steps, np.array([line.get(key) for line in metrics], float), style, label=label, markersize=3)
    axes.set(xlabel="environment steps", ylabel="return", xlim=(0, None))
    axes.set_title(without_paths(title)[-70:], parse_math=False, fontsize=11)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
