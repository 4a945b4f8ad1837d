"""A GIF of an episode: the arena, the first fish from close by, and what each of its eyes sees."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from . import bouts
from .facts import Facts
from .state import State

_PANEL, _GAP, _TITLE, _STRIP = 300, 10, 22, 16
"""In pixels: the side of a view, the space around it, and the heights of a line of text and of one channel."""
_SMOOTHING = 3
"""Views are drawn this many times as large, and then shrunk."""
_CLOSE_UP = 24.0
"""The width of the close-up view, in mm."""
_TRAIL = 50
"""The length of the trail behind a fish, in steps."""
_SPEED = 2
"""How many times as fast as life the GIF plays."""
_PAGE, _TEXT, _WALL, _WATER = (18, 20, 26), (220, 224, 232), (0, 0, 0), (44, 74, 104)
_FISH, _EATING, _PATH = (250, 214, 140), (120, 255, 140), (130, 160, 185)
_PREY, _PREDATOR, _FLOOR = (226, 190, 255), (150, 24, 34), (255, 80, 70)


def animate(states: Sequence[State], observe: Callable[[State], Any], facts: Facts, path: Path) -> None:
    seen, states, font = [observe(state) for state in states], jax.device_get(states), ImageFont.load_default(13)
    trail = np.array([state.fish.position.stacked() for state in states])
    frames = (
        _frame(state, trail[max(0, time - _TRAIL) : time + 1], jax.device_get(seen[time]), facts, font)
        for time, state in enumerate(states)
    )
    palette = _palette()
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=1000 * facts.step_seconds / _SPEED, loop=0)


def _palette() -> Image.Image:
    """The GIF's colours, each blended into its background. One palette for all frames keeps the file small."""
    blends = [(_WATER, colour, 4) for colour in (_FISH, _EATING, _PREY, _PATH, _PREDATOR)]
    blends += [(_PAGE, _TEXT, 4), (_WALL, _WATER, 8), (_WALL, _PREY, 8), (_WALL, _FLOOR, 6)]
    colours = np.concatenate([np.linspace(start, end, count) for start, end, count in blends])
    image = Image.new("P", (1, 1))
    image.putpalette(colours.astype(np.uint8).tobytes())
    return image


def _frame(state: State, trail: np.ndarray, seen: dict[str, np.ndarray], facts: Facts, font: Any) -> Image.Image:
    left, right, below = _GAP, _PANEL + 2 * _GAP, _TITLE + _PANEL
    height = below + _TITLE + _STRIP * (1 + len(facts.eyes.rings)) + _GAP
    frame = Image.new("RGB", (2 * _PANEL + 3 * _GAP, height), _PAGE)
    for x, centre, width in ((left, np.zeros(2), facts.arena.size), (right, trail[-1, 0], _CLOSE_UP)):
        frame.paste(_View(centre, width).of(state, trail, facts), (x, _TITLE))
    for x, eye in ((left, 0), (right, 1)):
        frame.paste(_retina(seen["uv"][0, eye], seen["red"][0, eye], facts, flipped=eye == 0), (x, below + _TITLE))
    tally = f"{state.time * facts.step_seconds:.1f} s    captures {state.total.captured[0]}"
    texts = {
        (left, 0): f"{tally}    energy {max(state.fish.energy[0], 0):.2f}",
        (right, 0): f"{_CLOSE_UP:g} mm wide    {bouts.NAMES[state.fish.bout[0]].replace('_', ' ')}",
        (left, below): "left eye, from back to front: UV, then red",
        (right, below): "right eye, from front to back",
    }
    for (x, y), text in texts.items():
        ImageDraw.Draw(frame).text((x, y + 4), text, _TEXT, font)
    return frame


def _retina(uv: np.ndarray, red: np.ndarray, facts: Facts, flipped: bool) -> Image.Image:
    """One eye's view: a row for each channel, in which each pixel shows the receptor nearest to its angle."""
    eyes = facts.eyes
    angles = np.linspace(eyes.red_angles[0], eyes.red_angles[-1], _PANEL)[:: -1 if flipped else 1]

    def row(counts: np.ndarray, receptors: np.ndarray, brightest: float, colour: tuple[int, ...]) -> np.ndarray:
        nearest = abs(angles[:, None] - eyes.given_at(receptors)).argmin(1)
        return np.minimum(counts[nearest, None] / max(brightest, 1), 1) ** 2 * colour

    floor = [facts.sediment.brightness * np.exp(-ring / facts.arena.attenuation) for ring in eyes.rings]
    rows = [row(uv, eyes.uv_angles, 2.6 * eyes.background * facts.arena.attenuation, _PREY)]
    rows += [row(counts, eyes.red_angles, most, _FLOOR) for counts, most in zip(red, floor, strict=True)]
    return Image.fromarray(np.repeat(rows, _STRIP, 0).astype(np.uint8))


class _View:
    """A square of the arena, from above."""

    def __init__(self, centre: np.ndarray, width: float) -> None:
        self._side = _PANEL * _SMOOTHING
        self._centre, self._scale = centre, self._side / width
        self._image = Image.new("RGB", (self._side, self._side), _WALL)
        self._pen = ImageDraw.Draw(self._image)

    def of(self, state: State, trail: np.ndarray, facts: Facts) -> Image.Image:
        arena, body, fish = facts.arena, facts.fish, state.fish
        self._water(-arena.half, arena.half, arena.half, 1)
        if arena.dark_share:
            self._water(-arena.half, arena.dark_until, arena.half, arena.dark_light)
        if state.attack.active:
            self._disc(np.asarray(state.attack.position.stacked()), facts.predator.radius, _PREDATOR)
        for place in np.asarray(state.swarm.position.stacked())[state.swarm.alive]:
            self._disc(place, 1.5 * facts.prey.radius, _PREY)
        for index in np.flatnonzero(fish.alive):
            self._pen.line([self._pixel(place) for place in trail[:, index]], _PATH, _SMOOTHING)
            head, colour = trail[-1, index], _EATING if state.latest.captured[index] else _FISH
            forward = np.array([np.cos(fish.heading[index]), np.sin(fish.heading[index])])
            side = np.array([-forward[1], forward[0]]) * max(body.head_radius, 2 * _SMOOTHING / self._scale)
            self._pen.polygon([*map(self._pixel, (head + side, head - side, head - body.tail * forward))], colour)
            self._disc(head, np.hypot(*side) * 1.4, colour)
        return self._image.reduce(_SMOOTHING)

    def _pixel(self, place: Any) -> tuple[float, float]:
        x, y = (place - self._centre) * self._scale
        return self._side / 2 + x, self._side / 2 - y

    def _water(self, left: float, right: float, half: float, light: float) -> None:
        colour = tuple((np.array(_WATER) * light**0.35).astype(int).tolist())
        self._pen.rectangle([self._pixel(np.array([left, half])), self._pixel(np.array([right, -half]))], colour)

    def _disc(self, centre: np.ndarray, radius: float, colour: tuple[int, ...]) -> None:
        (x, y), pixels = self._pixel(centre), max(radius * self._scale, _SMOOTHING)
        self._pen.ellipse([x - pixels, y - pixels, x + pixels, y + pixels], colour)
