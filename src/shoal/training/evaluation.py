"""Complete episodes with fixed seeds. Training, `eval` and `record` all play them here, so that they agree."""

import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from shoal.contracts.types import (
    Behaviour,
    Control,
    FullInfo,
    LastInfo,
    TimeStep,
    Transition,
    Tree,
    Weights,
    WholeEpisodes,
)
from shoal.ops import trees
from shoal.settings.sections import Config
from shoal.support.errors import Diverged, TrainingError
from shoal.training.audit import Audit
from shoal.training.collector import STUCK_REMEDY, Collector, finite, from_environment, in_episode, stuck
from shoal.training.compiling import Program

_MOST_KEPT_BYTES = 2**28
"""For the steps of episodes that are played together. One episode alone may take more."""


class Played(NamedTuple):
    seed: int
    scores: dict[str, float]
    """`return`, `length`, and the environment's own metrics."""
    seconds: float
    """Its share, by steps, of the time that playing took."""
    steps: Transition | None
    """With a leading time axis, if they were asked for."""


class Evaluator:
    def __init__(
        self,
        collector: Collector,
        greedy: bool,
        silence: np.ndarray | None = None,
        strict: bool = True,
        poll: Callable[[], None] = lambda: None,
        drops: bool = False,
        checks_masks: bool = True,
        info: tuple[str, ...] = (),
        audit: Audit | None = None,
    ) -> None:
        """A non-finite number from the environment is an error if `strict`, and else gives that episode a NaN return.

        If it `drops`, means leave such episodes out. `info` names keys to score beside the environment's own metrics,
        unless steps are kept. `poll` is called often, and may raise to abandon the work.
        """
        self._collector, self._strict, self._poll = collector, strict and not drops, poll
        self._drops, self._checks_masks, self._info, self._audit = drops, checks_masks, info, audit
        self._control = Control(noise=None if greedy else np.float32(1), silence=silence)
        self._auditing = threading.Lock()  # Seeds are evaluated on several threads.

    @classmethod
    def of(cls, collector: Collector, config: Config, rollout: Any, audit: Audit, **options: Any) -> "Evaluator":
        """As a run's settings ask. Evolution survives a non-finite episode, so its evaluation does too."""
        return cls(
            collector,
            config.eval.greedy,
            strict=not isinstance(rollout, WholeEpisodes),
            drops=config.non_finite == "drop",
            checks_masks=config.conventions > 1,
            info=config.eval.info,
            audit=audit,
            **options,
        )

    def behaviour(self, weights: Weights) -> Behaviour:
        return jax.device_put(Behaviour(weights, self._control), jax.local_devices()[0])

    def scores(self, weights: Weights, seeds: np.ndarray) -> dict[str, np.ndarray]:
        """Each score of each episode."""
        played = [episode.scores for episode in self.play(weights, seeds)]
        return {name: np.array([scores[name] for scores in played]) for name in played[0]}

    def means(self, scores: dict[str, np.ndarray]) -> dict[str, Any]:
        """Over episodes. A key of the info is averaged over those that gave it."""
        kept = np.isfinite(scores["return"]) | (not self._drops)
        means: dict[str, Any] = {}
        for name, values in scores.items():
            given = kept & (~np.isnan(values) | (name not in self._info))
            means[name] = as_json(values[given].mean()) if given.any() else None
            if self._audit and given.sum() < kept.sum():
                with self._auditing:
                    self._audit.warn(name, f"only {given.sum()} of {kept.sum()} episodes gave '{name}' in their info.")
        return means | ({"dropped_episodes": int((~kept).sum())} if self._drops else {})

    def play(
        self, weights: Weights, seeds: np.ndarray, keep: FullInfo | None = None, together: int | None = None
    ) -> Iterator[Played]:
        """One episode for each seed, in order, at most `together` at a time. With `keep`, their steps too.

        Episode i always runs in the same slot of a batch of the same width, so that no rounding depends on the others.
        """
        width, behaviour = self._collector.width, self.behaviour(weights)
        for start in range(0, len(seeds), width):
            batch, first = seeds[start : start + width], 0
            while first < len(batch):
                slots = np.arange(first, min(first + (together or width), len(batch)))
                first += yield from self._play_batch(behaviour, np.resize(batch, width), slots, keep)
            if self._audit:
                with self._auditing:
                    self._audit.conclude()

    def _play_batch(
        self, behaviour: Behaviour, seeds: np.ndarray, slots: np.ndarray, keep: FullInfo | None
    ) -> Generator[Played, None, int]:
        """Returns how many of `slots` it finished. It gives up the last ones if their steps take too much memory."""
        running = np.isin(np.arange(len(seeds)), slots)
        info = () if keep else self._info
        scores = {name: np.zeros(len(seeds)) for name in ("return", "length", *self._collector.spec.metrics, *info)}
        kept, finished = {slot: _Column() for slot in slots}, 0
        waiting, seconds, resumed = list(slots), 0.0, Program.working_clock()
        for stretch in self._collector.play(behaviour, seeds, running.copy(), LastInfo(info) if info else keep):
            self._poll()
            running = self._add(scores, stretch, running)
            if keep:
                stretch = jax.tree.map(np.asarray, stretch)
                for slot in waiting:
                    kept[slot].extend(stretch, slot, int(scores["length"][slot]))
                while len(waiting) > 1 and sum(column.bytes for column in kept.values()) > _MOST_KEPT_BYTES:
                    running[waiting[-1]] = False
                    del kept[waiting.pop()]
            seconds += Program.working_clock() - resumed
            while waiting and not running[waiting[0]]:
                slot, finished = waiting.pop(0), finished + 1
                own = {name: float(values[slot]) for name, values in scores.items()}
                yield Played(
                    int(seeds[slot]),
                    own,
                    seconds * own["length"] / scores["length"].sum(),
                    kept.pop(slot).joined() if keep else None,
                )
            if not waiting:
                break
            resumed = Program.working_clock()
        return finished

    def _add(self, scores: dict[str, np.ndarray], stretch: Transition, running: np.ndarray) -> np.ndarray:
        """Adds a stretch to the scores, and says which episodes go on."""
        after, info = stretch.after, {name: stretch.after.info[name] for name in list(scores)[2:]}
        # Only what scoring needs comes to the host.
        numbers, reward, terminated, truncated, info = jax.tree.map(
            np.asarray, (from_environment(stretch), after.reward, after.terminated, after.truncated, info)
        )
        broken = ~finite(numbers, terminated.shape, np)
        ends = terminated | truncated | broken
        real = in_episode(running, ends)
        choices = jax.tree.map(
            np.asarray, TimeStep(None, alive=stretch.before.alive, action_mask=stretch.before.action_mask)
        )
        if self._checks_masks and (stuck(choices).any(-1) & real).any():
            raise TrainingError(f"The action mask left an agent no legal action in an evaluation. {STUCK_REMEDY}")
        if self._strict and (real & broken).any():
            slot = (real & broken).any(0).argmax()
            raise Diverged(
                f"Evaluation environment {slot} returned a non-finite observation or reward (NaN or inf). "
                "To go on without such episodes, set non_finite=drop."
            )
        reward = np.where(broken, np.nan, reward.mean(-1, dtype=float))
        scores["return"] += np.where(real, reward, 0).sum(0)
        scores["length"] += real.sum(0)
        for name, values in info.items():
            scores[name] += np.where(real & ends, values.reshape(*real.shape, -1).mean(-1), 0).sum(0)
        if self._audit:
            with self._auditing:
                self._audit.see_rewards(stretch, real & ~broken)
                self._audit.see_cuts(scores["length"][(real & truncated).any(0)])
        return running & ~ends.any(0)


class _Column:
    """One slot's steps, copied out of the stretches. A time step is stored once, though two transitions share it."""

    def __init__(self) -> None:
        self.bytes = self._length = 0
        self._timesteps: list[TimeStep] = []
        self._others: list[Tree] = []

    def extend(self, stretch: Transition, slot: int, length: int) -> None:
        """Takes the rows that bring it to `length`."""
        if length == self._length:
            return
        if not self._timesteps:
            self._timesteps.append(self._copy(stretch.before, 1, slot))
        rows, self._length = length - self._length, length
        self._timesteps.append(self._copy(stretch.after, rows, slot))
        self._others.append(self._copy((stretch.first, stretch.carry, stretch.action, stretch.extras), rows, slot))

    def _copy(self, tree: Tree, rows: int, slot: int) -> Tree:
        copied = jax.tree.map(lambda leaf: leaf[:rows, slot].copy(), tree)
        self.bytes += sum(leaf.nbytes for leaf in jax.tree.leaves(copied))
        return copied

    def joined(self) -> Transition:
        timesteps, (first, carry, action, extras) = (
            jax.tree.map(lambda *parts: np.concatenate(parts), *pieces) for pieces in (self._timesteps, self._others)
        )
        before, after = trees.take(timesteps, slice(-1)), trees.take(timesteps, slice(1, None))
        return Transition(before, first, carry, action, extras, after)


def as_json(score: Any) -> float | None:
    """JSON has no NaN, so a score that is not a number is `None`."""
    return float(score) if np.isfinite(score) else None
