"""Plays an archive's elites again. The episode that won an elite its cell was picked for its luck too."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from shoal.contracts.types import Behaviour, Control, Weights, WholeEpisodes
from shoal.ops import trees
from shoal.ops.archive import Archive
from shoal.settings.sections import Config
from shoal.training import keys
from shoal.training.playing.collector import Collector
from shoal.training.programs.compiling import Program

_SHARE_OF_TRAINING = 0.1
"""The most episodes that elites play beyond their first turn, as a share of training's."""


class Elites:
    def __init__(self, collector: Collector, rollout: Any, control: Control, poll: Callable[[], None]) -> None:
        """They play side by side, in the batch of a generation of `rollout`. `poll` may raise to stop the work."""
        self._rollout = rollout if isinstance(rollout, WholeEpisodes) else WholeEpisodes(collector.width)
        self._control, self._poll = control, poll
        episodes = functools.partial(collector.episodes, rollout=self._rollout)
        self._episodes = Program(episodes) if collector.compiled else episodes

    def scored(
        self, archive: Archive, policy: Weights, config: Config, step: int, trained_episodes: int = 0
    ) -> Archive:
        """The archive without its weights, and with each fitness from fresh episodes: NaN if none was finite.

        `policy` is one of the run's, to show how weights are laid out. Each elite plays one turn, as in training, and
        more, up to `eval.episodes`, as far as that costs little beside `trained_episodes`.
        """
        cells, (members, each) = np.flatnonzero(archive.filled), (self._rollout.members, self._rollout.each)
        affordable = _SHARE_OF_TRAINING * trained_episodes / max(1, len(cells))
        turns = max(1, int(min(affordable, config.eval.episodes)) // each)
        batches = np.resize(cells, (math.ceil(len(cells) * turns / members), members))
        totals, counts = np.zeros((2, len(archive.fitness)))
        for index, batch in enumerate(batches):
            self._poll()
            weights = trees.take(archive.weights, batch)
            # In a game of teams, a policy holds the weights of the side that learns under that side's name.
            behaviour = Behaviour(
                weights if weights.keys() == policy.keys() else dict.fromkeys(policy, weights), self._control
            )
            key = np.random.SeedSequence([config.seed, keys.Purpose.ABSOLUTE, step, index]).generate_state(2)
            played = self._episodes(*jax.device_put((behaviour, key), jax.local_devices()[0]))
            returns = np.asarray(played.episodes.returns, float).reshape(members, each)
            np.add.at(totals, batch, np.nansum(returns, 1))
            np.add.at(counts, batch, np.isfinite(returns).sum(1))
        with np.errstate(invalid="ignore"):
            fitness: Any = np.where(archive.filled, totals / counts, -np.inf).astype(np.float32)
        return replace(archive, weights={}, fitness=fitness)


def qd_metric(archives: list[Archive], config: Config) -> dict[str, float]:
    """The elites' total fitness above `algo.lowest_fitness`, for a line of the log. One below it adds nothing."""
    own = (team.algo["lowest_fitness"] for team in config.teams.values() if "lowest_fitness" in team.algo)
    lowest = next(own, getattr(config.algo, "lowest_fitness", None))
    if lowest is None or not archives:
        return {}
    gains = np.concatenate([each.fitness for each in archives]).astype(float) - lowest
    return {"train/qd_score": float(gains[gains > 0].sum())}
