"""MuJoCo Playground, without its training wrappers, which have the same faults as Brax's."""

from pathlib import Path
from typing import Any

from mujoco_playground import registry

from shoal import syntax
from shoal.envs.animation import save_gif
from shoal.envs.brax import Physics
from shoal.envs.registry import refuse_unknown
from shoal.errors import unknown
from shoal.types import EnvSpec, Tree


def make_playground(task: str, options: dict[str, Any]) -> Any:
    if task not in registry.ALL_ENVS:
        raise unknown("Playground environment", task, registry.ALL_ENVS)
    options = syntax.flatten(options)
    # Action repeat belongs to the wrappers, so it would do nothing.
    refuse_unknown(options, syntax.flatten(registry.get_default_config(task).to_dict()).keys() - {"action_repeat"})
    # The default implementation runs only on a GPU.
    return registry.load(task, config_overrides={"impl": "jax"} | options)


class Playground(Physics):
    def __init__(self, native: Any, time_limit: int | None) -> None:
        super().__init__(native, time_limit or native.unwrapped._config.get("episode_length", EnvSpec.time_limit))

    def animate(self, states: list[Tree], path: Path) -> None:
        save_gif(self.env.render(states), path, float(self.env.dt))


adapt = Playground
