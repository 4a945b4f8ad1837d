"""Holds the training state of seeds that advance together, and runs the cycle on it a chunk at a time."""

from collections.abc import Sequence

import jax
import numpy as np

from shoal.contracts.algorithm import Algorithm
from shoal.contracts.types import Weights, WholeEpisodes
from shoal.ops import trees
from shoal.support.errors import UsageError
from shoal.training import keys
from shoal.training.coefficients import coefficients_of
from shoal.training.collector import Collector
from shoal.training.compiling import Program, quick_to_run
from shoal.training.contract import Checked
from shoal.training.cycle import Cycle, State, wide
from shoal.training.placement import Placement
from shoal.training.reports import Report

_LARGE_LAYER = 2**15
"""Weights in a layer whose products gain from threads."""


class Trainer:
    def __init__(self, algorithm: Algorithm, collector: Collector) -> None:
        self._algorithm, self._collector = algorithm, collector
        self.compiled = collector.compiled
        self.borrowed: Weights = {}
        """Networks that new seeds start from."""
        self.weights: Weights = jax.eval_shape(Checked(algorithm).init_weights, keys.base_keys(0)[0])
        """The shapes of one policy."""
        self._large = any(leaf.size >= _LARGE_LAYER for leaf in jax.tree.leaves(self.weights))
        self._cycle = Cycle(algorithm, collector, self._large)
        self.coefficients = coefficients_of(algorithm.settings)
        self._init = Program(self._cycle.init)
        self._state: State | None = None

    @property
    def episodes_per_iteration(self) -> int:
        rollout = self._algorithm.rollout
        assert isinstance(rollout, WholeEpisodes)
        return rollout.members * rollout.each

    def shapes(self) -> State:
        """Of one seed's state."""
        return self._init.shapes(keys.base_keys(0), self.borrowed, self.coefficients)

    def fresh(self, seed: int) -> State:
        return self._init(keys.base_keys(seed), self.borrowed, self.coefficients)

    def load(self, placement: Placement, states: Sequence[State]) -> None:
        """Takes up other seeds. If they are placed as the last were, nothing is compiled again."""
        if self._state is None or placement != self._placement:
            self._placement: Placement = placement
            self._chunk = Program(
                placement.everywhere(self._cycle.chunk), quick_to_run(self._large and placement.devices == 1)
            )
            self._policies = Program(placement.each_seed(self._policies_of))
        self._state, self._untried = placement.put(states), True
        self._policies.prepare(self._state)  # So that a fault in it shows before any training.
        self._collector.restart()
        if self.compiled:
            self._chunk.prepare(self._state, wide(0), np.int32(0))

    def _policies_of(self, state: State) -> dict[str, Weights]:
        return Checked(self._algorithm).policies(state.algorithm, self.weights)

    def _check_devices_agree(self) -> None:
        assert self._state is not None
        if self._algorithm.data_parallel and (name := self._placement.differing(self._state.algorithm)):
            raise UsageError(
                f"{type(self._algorithm).__name__}.tell leaves '{name}' different on each device, but it must be the "
                "same. With data_parallel = True, `tell` sees only its device's environments. Pass what it learns "
                "through ops.sum_over_devices, mark state of each environment as shoal.PerEnv, or set "
                "data_parallel = False."
            )

    def states(self) -> list[State]:
        self._check_devices_agree()
        return self._placement.fetch(self._state)

    def policies(self) -> list[dict[str, Weights]]:
        return self._placement.fetch(self._policies(self._state))

    def advance(self, step: int, until: int, most: int) -> list[Report]:
        """Trains from `step` until the count reaches `until`, for at most `most` iterations.

        Returns each seed's reports, with a leading iteration axis.
        """
        assert self._state is not None
        if self.compiled:
            self._state, outcome = self._chunk(self._state, wide(until), np.int32(most))
            if self._untried:
                self._check_devices_agree()
            self._untried = False
            return [trees.take(reports, slice(int(count))) for count, reports in self._placement.fetch(outcome)]
        reports: list[Report] = []
        while step < until and len(reports) < most:
            self._state, report = self._cycle(self._state)
            reports.append(jax.tree.map(np.asarray, report))
            step += int(reports[-1].steps)
            if reports[-1].faulty >= 0:
                break
        return [jax.tree.map(lambda *rows: np.stack(rows), *reports)]
