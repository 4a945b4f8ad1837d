"""The adapter for Brax. It removes the wrappers that reset and batch, which reuse one start and hide the ending."""

import functools
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax import envs
from brax.envs.wrappers.training import EpisodeWrapper
from jaxtyping import Array

from shoal.contracts import spaces
from shoal.contracts.layout import Layout
from shoal.contracts.spaces import Box
from shoal.contracts.types import TimeStep, Tree
from shoal.envs.animation import save_gif
from shoal.envs.in_jax import randomising, wrappers
from shoal.envs.in_jax.jax_adapter import Adapter, any_key
from shoal.envs.reading import Reading
from shoal.envs.registry import built_with, keywords_of, refuse_unknown
from shoal.support.errors import unknown

_USUAL_LIMIT = 1000
"""The limit that `envs.create` gives Brax's tasks, which have none of their own."""
_RANDOMISING = "DomainRandomizationVmapWrapper"
_TASKS = (
    "ant",
    "fast",
    "halfcheetah",
    "hopper",
    "humanoid",
    "humanoidstandup",
    "inverted_pendulum",
    "inverted_double_pendulum",
    "pusher",
    "reacher",
    "swimmer",
    "walker2d",
)
"""Names to suggest, since Brax has no public list. Any task that is registered with it can be made."""


def make_brax(task: str, options: dict[str, Any]) -> Any:
    try:
        env = built_with(functools.partial(envs.get_environment, task), options)
    except KeyError as error:
        if error.args == (task,):
            raise unknown("Brax environment", task, _TASKS) from None
        raise
    if wrappers.is_stock(type(env)):  # One of them takes any keyword without a word.
        refuse_unknown(options, keywords_of(type(env)))
    return env


def _kinds(layer: Any) -> set[str]:
    """Its suite's classes, by name: either suite's wrappers can wrap the other's tasks, or not be installed."""
    return {kind.__name__.removeprefix("Brax") for kind in type(layer).__mro__ if wrappers.is_stock(kind)}


def randomiser(native: Any, setting: Any) -> randomising.Randomise | None:
    """That of `env.randomise`, unless it is unset and the stack has a wrapper that randomises."""
    if setting is not None:
        return None if setting is False else randomising.of_setting(setting)
    layer = next((layer for layer in wrappers.layers(native) if _RANDOMISING in _kinds(layer)), None)
    return None if layer is None else randomising.of_wrapper(layer)


def single_episode(native: Any, time_limit: int | None) -> tuple[Any, int | None]:
    """A stack that plays one episode of one environment, and that episode's limit, if it has one."""
    timers = [layer for layer in wrappers.layers(native) if isinstance(layer, EpisodeWrapper)]
    if len(timers) > 1 and any(timer.action_repeat != 1 for timer in timers):
        raise wrappers.refusal(timers[0], "it is there twice, and both count the repeated steps", "Keep one.")
    limit = time_limit or min((math.ceil(timer.episode_length / timer.action_repeat) for timer in timers), default=None)

    def change(layer: Any) -> Any:
        if _kinds(layer) & {"AutoResetWrapper", "VmapWrapper", _RANDOMISING}:
            return wrappers.removed(layer)
        if not isinstance(layer, EpisodeWrapper):
            return layer
        if any(isinstance(inner, EpisodeWrapper) for inner in wrappers.layers(layer)[1:]):
            return wrappers.removed(layer)
        return wrappers.replaced(layer, episode_length=limit * layer.action_repeat)

    return wrappers.rebuilt(native, change), limit


def timed_out(state: Any) -> Array:
    """Whether the state is at its time limit, where Brax also sets `done`."""
    return jnp.asarray(state.info.get("truncation", 0)) > 0


class Physics(Adapter):
    """The adapter for Brax and MuJoCo Playground, which share a state with `obs`, `reward`, `done` and `metrics`.

    Their tasks take actions in [-1, 1], and rescale them where the motors need it.
    """

    is_physics = True

    def __init__(
        self, env: Any, time_limit: int | None, reading: Reading, randomise: randomising.Randomise | None = None
    ) -> None:
        super().__init__(reading)
        self.env, self._randomised = env, randomising.Randomised(env, randomise) if randomise else None
        self._reset = jax.jit(env.reset)
        start = jax.eval_shape(self._reset, any_key())
        self.refuse_hidden_reset(start)
        self._views = views = reading.views(self.observation_spec(start.obs))
        action = Box(-np.ones(env.action_size), np.ones(env.action_size))
        self.describe(Layout("single", ("agent",), (views.policy,), (action,), views.inside), time_limit)
        if self._randomised:
            self._randomised.check_effect()

    def refuse_hidden_reset(self, start: Any) -> None:
        if {"first_obs", "AutoResetWrapper_first_obs"} & start.info.keys():
            raise wrappers.refusal(
                self.env,
                "an automatic reset beneath it is out of shoal's reach, and would lose the final observation",
                "Keep what it wraps in `self.env`, or build that with auto_reset=False.",
            )

    def terminated(self, state: Any, done: Array) -> Array:
        return done & ~timed_out(state)

    def reset(self, key: Array) -> tuple[Tree, TimeStep]:
        if not self._randomised:
            return self._convert(self._reset(key))
        drawn = self._randomised.draw(jax.random.fold_in(key, 2**31))
        return self._convert(self._randomised.env_with(drawn).reset(key), drawn)

    def step(self, state: Tree, action: Array, key: Array) -> tuple[Tree, TimeStep]:
        action = self.layout.unpack_action(action)
        if not self._randomised:
            return self._convert(self.env.step(state, action))
        state, drawn = state
        return self._convert(self._randomised.env_with(drawn).step(state, action), drawn)

    def suite_states(self, states: list[Tree]) -> list[Any]:
        return [state for state, _ in states] if self._randomised else states

    def _convert(self, state: Any, drawn: randomising.Fields | None = None) -> tuple[Tree, TimeStep]:
        done = state.done > 0
        return (state, drawn) if drawn else state, TimeStep(
            self.layout.pack_observation(state.obs, jnp),
            state.reward,
            terminated=self.terminated(state, done),
            truncated=done,
            global_state=self._views.of_critic(spaces.plain(state.obs)),
            info={**state.metrics, "physics": drawn} if drawn else state.metrics,
        )


class Brax(Physics):
    def animate(self, states: list[Tree], path: Path) -> None:
        from brax.io import image

        poses = [state.pipeline_state for state in self.suite_states(states)]
        save_gif(image.render_array(self.env.sys, poses), path, float(self.env.dt))


def adapt(native: Any, time_limit: int | None, reading: Reading, randomise: Any = None) -> Brax:
    env, limit = single_episode(native, time_limit)
    stock = wrappers.is_stock(type(wrappers.layers(env)[-1]))
    return Brax(env, limit or (_USUAL_LIMIT if stock else None), reading, randomiser(native, randomise))
