"""Watches an environment's steps for signs that it is not the task that its user means. Each is reported once."""

from collections.abc import Callable

import numpy as np

from shoal.contracts import spaces
from shoal.contracts.types import EnvSpec, Transition
from shoal.support.console import say

_MOST_AGENTS = 64
_TINY, _HUGE, _DIM_BYTES = 1e-4, 1e6, 16


class Audit:
    """Watches steps, with axes `time env`, for signs of a faulty environment. `valid` marks those of episodes."""

    def __init__(
        self, spec: EnvSpec, standardised: bool | None, default_limit: bool, report: Callable[[str], None] = say
    ) -> None:
        """`standardised` is `None` if no algorithm is chosen. `default_limit` says that nobody chose the time limit."""
        self._spec, self._standardised, self._default_limit, self._report = spec, standardised, default_limit, report
        self._warned: set[str] = set()
        self._largest: dict[str, float] = {}
        self.largest_reward = 0.0
        agents = min(spec.num_agents, _MOST_AGENTS)
        self._count, self._sums, self._products = 0, np.zeros((2, agents)), np.zeros((2, agents, agents))
        self._zero_sum = True

    def warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self._report(f"Warning: {message}")

    def see_observations(self, steps: Transition, valid: np.ndarray) -> None:
        for name, leaf in spaces.leaves(steps.after.observation, "observation"):
            self._largest[name] = max(self._largest.get(name, 0), float(np.abs(leaf[valid]).max(initial=0)))

    def see_rewards(self, steps: Transition, valid: np.ndarray) -> None:
        rewards, earlier = (np.asarray(timestep.reward, float)[valid] for timestep in (steps.after, steps.before))
        size = np.abs(rewards).max(-1, initial=0)
        self.largest_reward = max(self.largest_reward, size.max(initial=0))
        self._zero_sum &= bool((np.abs(rewards.sum(-1)) <= 1e-5 * size).all())
        if self._spec.num_agents > 1:
            series = np.stack([rewards, rewards - earlier])[..., :_MOST_AGENTS]
            self._count += len(rewards)
            self._sums += series.sum(1)
            self._products += series.swapaxes(1, 2) @ series

    def see_cuts(self, lengths: np.ndarray) -> None:
        """Notes the lengths of episodes that were truncated."""
        if self._default_limit and (lengths == self._spec.time_limit).any():
            self.warn(
                "limit",
                f"this environment states no time limit, so shoal cut episodes at {self._spec.time_limit:,} steps. "
                "Set env.time_limit to choose another.",
            )

    def conclude(self) -> None:
        """Warns of whatever the steps so far show."""
        if pair := self._opponents():
            self.warn(
                "opponents",
                f"the rewards of agents {pair[0]} and {pair[1]} oppose each other, but they are in one team, whose "
                "mean return says little about how well they play. Part them with teams.NAME.agents=[...].",
            )
        if 0 < self.largest_reward < _TINY or self.largest_reward > _HUGE:
            self.warn(
                "rewards",
                f"the largest reward so far is {self.largest_reward:.2g}. PPO and evolution rescale rewards, but "
                "other algorithms need a scale near 1.",
            )
        remedy = "or set algo.normalise_observations=true."
        if self._standardised is None:
            remedy = "unless your algorithm has algo.normalise_observations=true, as PPO does."
        for name, spec in () if self._standardised else spaces.leaves(self._spec.observation, "observation"):
            largest = self._largest.get(name, 0)
            if spec.dtype == "uint8" and 0 < largest <= spec.byte_scale / _DIM_BYTES:
                self.warn(
                    name,
                    f"the bytes of the {name} are divided by {spec.byte_scale}, but the largest so far is "
                    f"{largest:g}. Declare their true bound or give them as floats, {remedy}",
                )
            elif 0 < largest < _TINY or largest > _HUGE:
                self.warn(
                    name, f"the largest value of the {name} so far is {largest:.2g}. Bring its scale near 1, {remedy}"
                )

    def _opponents(self) -> tuple[str, str] | None:
        layout = self._spec.layout
        names = [str(name) for name in (layout.agents if layout else range(self._spec.num_agents))]
        sides = {"adversary" in name: name for name in names}  # As the particle environments call them.
        if len(sides) == 2 and not self._spec.teams:
            return sides[True], sides[False]
        if not self._count:
            return None
        # Rewards that drift can correlate by chance, so their changes from step to step must oppose too.
        means = self._sums / self._count
        covariance = self._products / self._count - means[:, :, None] * means[:, None, :]
        deviation = np.sqrt(np.maximum(covariance.diagonal(0, 1, 2), 1e-9 * means**2 + 1e-100))
        correlation = (covariance / deviation[:, :, None] / deviation[:, None, :]).max(0)
        for agents in (self._spec.teams or {}).values():
            inside = np.isin(np.arange(len(correlation)), agents)
            correlation[np.ix_(inside, ~inside)] = 0
        if self._zero_sum and self.largest_reward and not self._spec.teams:
            correlation = self._products[0]
        elif correlation.min() > -max(0.4, 4 / self._count**0.5):
            return None
        first, second = sorted(np.unravel_index(correlation.argmin(), correlation.shape))
        return names[first], names[second]
