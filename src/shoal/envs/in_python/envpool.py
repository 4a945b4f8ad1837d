"""EnvPool's tasks by name. They are vector environments."""

import warnings
from collections.abc import Callable
from typing import Any

import envpool

from shoal.envs.registry import refuse_unknown
from shoal.support.errors import unknown

_SHOALS_OWN = ("num_envs", "batch_size", "seed", "env_seed", "max_episode_steps", "gym_reset_return_info")


def factory(task: str, options: dict[str, Any], time_limit: int | None) -> Callable[..., Any]:
    if task not in envpool.list_all_envs():
        raise unknown("EnvPool task", task, envpool.list_all_envs(), "envpool.list_all_envs() names them.")
    known = [key for key in envpool.make_spec(task).config._fields if key not in _SHOALS_OWN]
    refuse_unknown(options, [*known, "render_mode"])
    limit = {"max_episode_steps": time_limit} if time_limit else {}

    def make(num_envs: int, seed: int = 0) -> Any:
        with warnings.catch_warnings():  # It makes its spaces from bounds of another type.
            warnings.filterwarnings("ignore", ".*precision lowered")
            made = envpool.make_gymnasium(task, num_envs=num_envs, seed=seed, **limit, **options)
            _ = made.observation_space, made.action_space
        return made

    return make
