"""The one training cycle: ask, collect, tell. It is compiled whole where the environment allows, and else in parts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from shoal.contracts.algorithm import Algorithm
from shoal.contracts.types import (
    Behaviour,
    Clock,
    Episodes,
    Mean,
    Metrics,
    PerEnv,
    Steps,
    Transition,
    Tree,
    Weights,
    counted,
)
from shoal.ops import parallel, trees
from shoal.training.collector import Collector, finite, from_environment, stuck
from shoal.training.compiling import Program, quick_to_run
from shoal.training.keys import Purpose

MOST_ITERATIONS = 2048
"""In one chunk. It bounds the memory that reports take."""
_WORD = 2**24


class State(NamedTuple):
    """Everything on the device that a resumed run needs."""

    algorithm: Tree
    environments: Tree
    so_far: PerEnv | None
    """The return and length of each continuing episode."""
    roots: Array
    iteration: Array
    step: Int[Array, "2"]
    """In base 2^24, high digit first, since JAX's integers have 32 bits."""


class Report(NamedTuple):
    """What one iteration tells the host."""

    steps: Array
    episodes: Array
    faulty: Array
    """The first environment that returned a non-finite number, or -1."""
    stuck: Array
    """The first environment that left an agent no legal action, or -1."""
    dropped: Array
    """Episodes that met a non-finite number, if the run goes on without them."""
    metrics: Metrics


def digits(step: int) -> np.ndarray:
    return np.array(divmod(step, _WORD), np.int32)


class Cycle:
    def __init__(self, algorithm: Algorithm, collector: Collector, threads: bool = False) -> None:
        self._algorithm, self._collector = algorithm, collector

        def staged(part: Callable[..., Any]) -> Callable[..., Any]:
            return part if collector.compiled else Program(part, quick_to_run(threads))

        self._ask, self._tell = staged(self.ask), staged(self.tell)

    def init(self, roots: Array, borrowed: Weights, coefficients: dict[str, Array]) -> State:
        algorithm = self._algorithm.with_coefficients(coefficients)
        weights = algorithm.init_weights(roots[Purpose.WEIGHTS]) | borrowed
        environments, so_far = None, None
        if isinstance(self._algorithm.rollout, Steps):
            count = self._algorithm.config.num_envs
            environments = self._collector.init(roots[Purpose.ENVIRONMENTS], count)
            so_far = PerEnv(jnp.zeros((count, 2)))
        learner = algorithm.init(weights, roots[Purpose.ALGORITHM])
        state = State(learner, environments, so_far, roots, jnp.uint32(0), jnp.zeros(2, jnp.int32))
        return trees.cast_like(state, jax.tree.map(jnp.asarray, state))

    def __call__(self, state: State, coefficients: dict[str, Array]) -> tuple[State, Report]:
        state, behaviour, key = self._ask(state, coefficients)
        rollout = self._algorithm.rollout
        experience: Transition | Episodes
        if isinstance(rollout, Steps):
            environments, experience = self._collector.steps(state.environments, behaviour, key, rollout.length)
            state = state._replace(environments=environments)
        else:
            experience = self._collector.episodes(behaviour, key, rollout)
        return self._tell(state, coefficients, behaviour, experience)

    def chunk(self, state: State, coefficients: dict[str, Array], until: Array, most: Array) -> tuple[State, Any]:
        """Iterates until the step count reaches `until`, or `most` times. Gives the count and the reports."""
        iterate = jax.jit(self.__call__)  # So that finding the report's shape does not trace it a second time.

        def unfinished(loop: Any) -> Array:
            (high, low), count = loop[0].step, loop[1]
            return (count < most) & parallel.across_seeds((high < until[0]) | ((high == until[0]) & (low < until[1])))

        def advance(loop: Any) -> Any:
            state, count, reports = loop
            state, report = iterate(state, coefficients)
            return state, count + 1, jax.tree.map(lambda rows, row: rows.at[count].set(row), reports, report)

        reports = trees.zeros(iterate.eval_shape(state, coefficients)[1], (MOST_ITERATIONS,))
        state, count, reports = jax.lax.while_loop(unfinished, advance, (state, jnp.int32(0), reports))
        return state, (count, reports)

    def ask(self, state: State, coefficients: dict[str, Array]) -> tuple[State, Behaviour, Array]:
        algorithm = self._algorithm.with_coefficients(coefficients)
        learner, behaviour = algorithm.ask(state.algorithm, _clock(state, Purpose.ASK))
        return state._replace(algorithm=learner), behaviour, _clock(state, Purpose.ENVIRONMENTS).key

    def tell(
        self, state: State, coefficients: dict[str, Array], behaviour: Behaviour, experience: Any
    ) -> tuple[State, Report]:
        algorithm, so_far = self._algorithm.with_coefficients(coefficients), None
        if state.so_far is None:
            report = _report_episodes(experience)
        else:
            so_far, report = _report_steps(state.so_far, experience)
            experience = experience if algorithm.data_parallel else parallel.gathered(experience, axis=1)
        learner, metrics = algorithm.tell(state.algorithm, behaviour, experience, _clock(state, Purpose.TELL))
        carried, low = jnp.divmod(state.step[1] + report.steps, _WORD)
        step = jnp.stack([state.step[0] + carried, low])
        following = state._replace(algorithm=learner, so_far=so_far, iteration=state.iteration + 1, step=step)
        return trees.cast_like(following, state), report._replace(metrics=report.metrics | counted(metrics))


def _clock(state: State, purpose: Purpose) -> Clock:
    step = state.step[0] * float(_WORD) + state.step[1]
    return Clock(jax.random.fold_in(state.roots[purpose], state.iteration), state.iteration, step)


def _report_steps(so_far: PerEnv, rollout: Transition) -> tuple[PerEnv, Report]:
    def accumulate(so_far: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        first, reward = step
        so_far = jnp.where(first[:, None], 0, so_far) + jnp.stack([reward, jnp.ones_like(reward)], -1)
        return so_far, so_far

    last, running = jax.lax.scan(accumulate, so_far.value, (rollout.first, rollout.after.reward.mean(-1)))
    done = rollout.after.done
    # An environment is to blame only if it went wrong before the policy did.
    policy_sound = jnp.cumprod(finite(rollout.action, done.shape), 0).astype(bool)
    faulty = (~finite(from_environment(rollout), done.shape) & policy_sound) | (
        ~finite(rollout.before.observation, done.shape) & rollout.first
    )
    dropped = rollout.extras.get("dropped", jnp.zeros_like(done))
    flags = jnp.stack([done & ~dropped, faulty, stuck(rollout.before).any(-1), dropped], -1)
    columns = jnp.concatenate([jnp.where(flags[..., :1], running, 0), flags], -1, jnp.float32).sum(0)
    returns, lengths, ended, faulty, blocked, dropped = parallel.gathered(columns).T
    metrics = {"return": Mean(returns.sum(), ended.sum()), "length": Mean(lengths.sum(), ended.sum())}
    steps = jnp.int32(len(done) * len(ended))
    report = Report(steps, jnp.int32(ended.sum()), _first(faulty), _first(blocked), jnp.int32(dropped.sum()), metrics)
    return PerEnv(last), report


def _first(counts: Array | None) -> Array:
    return jnp.int32(-1) if counts is None else jnp.where(counts.any(), (counts > 0).argmax(), -1)


def _report_episodes(episodes: Episodes) -> Report:
    sound = episodes.sound
    metrics = {
        "return": Mean(jnp.where(sound, episodes.returns, 0).sum(), sound.sum()),
        "length": Mean(jnp.where(sound, episodes.lengths, 0).sum(), sound.sum()),
        "non_finite_episodes": Mean((~sound).sum(), len(sound)),
    }
    return Report(
        episodes.lengths.sum(), jnp.int32(len(sound)), _first(None), _first(episodes.stuck), (~sound).sum(), metrics
    )
