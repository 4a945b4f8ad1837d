"""Saves frames as a GIF."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image


def save_gif(frames: Iterable[np.ndarray], path: Path, seconds_each: float = 0.05) -> None:
    first, *rest = (Image.fromarray(np.asarray(frame)) for frame in frames)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=max(20, 1000 * seconds_each), loop=0)
