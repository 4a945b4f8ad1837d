"""pgx's board and card games. An agent is a seat: `player_0` moves first, whichever number pgx has drawn for it."""

import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import pgx
from jaxtyping import Array

from shoal.contracts.layout import Layout
from shoal.contracts.spaces import Discrete
from shoal.contracts.types import TimeStep, Tree
from shoal.envs import rivals
from shoal.envs.in_jax.jax_adapter import Adapter, any_key
from shoal.envs.reading import Reading
from shoal.envs.registry import refuse_unknown
from shoal.support.errors import unknown


def make_pgx(task: str, options: dict[str, Any]) -> pgx.Env:
    if task not in pgx.available_envs():
        raise unknown("pgx game", task, pgx.available_envs())
    refuse_unknown(options, ())
    return pgx.make(task)


class Pgx(Adapter):
    drawn_as = ".svg"
    self_play = True

    def __init__(self, native: pgx.Env, time_limit: int | None, reading: Reading) -> None:
        super().__init__(reading)
        self.env, count = native, native.num_players
        start = jax.eval_shape(native.init, any_key())
        seats = tuple(f"player_{seat}" for seat in range(count))
        spaces = (self.observation_spec(start.observation),) * count, (Discrete(len(start.legal_action_mask)),) * count
        self.describe(Layout("named" if count > 1 else "single", seats, *spaces), time_limit, rivals.each_alone(seats))

    def reset(self, key: Array) -> tuple[Tree, TimeStep]:
        game = self.env.init(key)
        players = (game.current_player + jnp.arange(self.spec.num_agents)) % self.spec.num_agents
        return (game, players), self._timestep(game, players)

    def step(self, state: Tree, action: Array, key: Array) -> tuple[Tree, TimeStep]:
        game, players = state
        game = self.env.step(game, action[(players == game.current_player).argmax()], key)
        return (game, players), self._timestep(game, players)

    def _timestep(self, game: Any, players: Array) -> TimeStep:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of naming the player.
            observation = jax.vmap(self.env.observe, (None, 0))(game, players)
        acting = players == game.current_player
        return TimeStep(
            observation,
            game.rewards[players],
            game.terminated,
            game.truncated,
            # What is legal for the player to move can give away its cards.
            action_mask=game.legal_action_mask | ~acting[:, None],
            acting=acting if len(players) > 1 else None,
        )

    def animate(self, states: list[Tree], path: Path) -> None:
        pgx.save_svg_animation([game for game, _ in states], path, frame_duration_seconds=0.8)


adapt = Pgx
