"""`fixed_points`: one step of a stored network as a function of its state, searched from a recording's states."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from shoal.contracts import spaces
from shoal.contracts.types import Carry, Control, EnvSpec, Tree
from shoal.ops import trees
from shoal.policies.intervening import During, read_steps
from shoal.policies.loading import LoadedPolicy, load
from shoal.storage.recording import Recording
from shoal.storage.run import readable_steps
from shoal.studies import stimuli
from shoal.studies.activity import dynamics, nulls
from shoal.studies.activity.dynamics import FixedPoints
from shoal.studies.activity.variables import read_activity
from shoal.studies.probing import Probe
from shoal.support.errors import UsageError
from shoal.teams.players import Player
from shoal.training.playing.collector import blank_timestep
from shoal.training.programs import compiling

_MOST_STATES = 10_000
_FIRST_STEPS = 10
"""The steps that are compared: few enough that a chaotic core has not magnified another machine's rounding."""


def fixed_points(
    run: str | Path,
    recording: str | Path,
    observation: Any = None,
    *,
    during: During = None,
    agent: int = 0,
    starts: int = 128,
    max_speed: float = 0.02,
    trust: bool = False,
) -> FixedPoints:
    """The states at which a core stands still, or nearly, under a constant input and without noise.

    Args:
        run: Its folder. The checkpoint and the policy are those that were recorded.
        recording: One without an intervention. The search starts among its states.
        observation: The agent's constant input, as one step of the recording holds it. By default, the mean one.
        during: The steps that give the starts and that mean, such as `(3, 7)` for a delay. By default, all.
        agent: Whose core.
        starts: How many searches. More find more points, and none can show that it has found all.
        max_speed: Slow points that move further than this in a step are left out.
        trust: Import the code that the run folder names.

    Returns:
        For each point, slowest first: its `hidden` units and whole `carry`, its `speed`, whether it is `fixed` and
        `stable`, and the `eigenvalues` of one step's Jacobian, by falling magnitude.

    Example:
        >>> points = shoal.fixed_points(run, shoal.record(run, "pole.h5", episodes=2), starts=8)
        >>> bool(points.stable[0])
        True
    """
    nulls.at_least(1, starts=starts)
    present = read_activity(recording, agent).present
    first, last = read_steps(during, present.shape[1])
    present[:, :first] = present[:, int(last) + 1 :] = False
    if not present.any():
        raise UsageError(f"Agent {agent} has no activity at the steps {during}.")
    with Recording(recording) as recorded:
        loaded = _recorded_policy(run, recorded, trust)
        player, core = _player(loaded, agent), dynamics.recorded_core(recorded, agent)
        shapes = _state_shapes(player, recorded)
        kept = np.linspace(0, present.sum() - 1, min(present.sum(), _MOST_STATES)).astype(int)
        parts = [recorded.read(name, np.s_[:, :, agent])[present][kept] for name in shapes]
        constant = _bytes_scaled(_observation(recorded, loaded.spec, agent, present, observation), player)
    visited = np.concatenate(
        [
            part[(..., *map(slice, shape))].reshape(len(part), -1)
            for part, shape in zip(parts, shapes.values(), strict=True)
        ],
        1,
        dtype=float,
    )

    def split(states: Any) -> Carry:
        ends = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in shapes.values())])
        named = zip(shapes.items(), ends, ends[1:], strict=False)
        return {name: states[..., start:end].reshape(*states.shape[:-1], *shape) for (name, shape), start, end in named}

    advance = _one_step(player, player.team.agents.index(agent), constant, split)
    step, jacobian = _on_host(advance), _on_host(jax.jacfwd(advance))
    with compiling.numerics(loaded._algorithm.config), jax.default_matmul_precision("highest"):
        points = dynamics.search(step, jacobian, visited, starts, max_speed)
        return dynamics.described(points, step, jacobian, split, core)


def _recorded_policy(run: str | Path, recording: Recording, trust: bool) -> LoadedPolicy:
    step = int(recording.attributes["checkpoint_step"])
    loaded = load(
        run, step if step in readable_steps(Path(run)) else "best", recording.attributes["policy"], trust=trust
    )
    if loaded.step != step:
        raise UsageError(
            f"{recording.path} was recorded at step {step:,}, which {run} does not keep. "
            "Give the run that was recorded, or record it again."
        )
    dynamics.require_intact(recording)
    if not _was_recorded(loaded, recording):
        raise UsageError(f"{recording.path} is of another network. Give the run that was recorded.")
    return loaded


def _was_recorded(loaded: LoadedPolicy, recording: Recording) -> bool:
    """A recording that holds no hash of the weights is known by its first episode's activity."""
    if "weights" in recording.attributes:
        return recording.attributes["weights"] == trees.fingerprint(loaded.params)
    episode = recording.episode(0)
    response = Probe(loaded, Control(), ()).open_loop(stimuli.as_steps(episode, loaded.spec), seed=0, forced=True)
    ours, theirs = response.extras.get("hidden", np.zeros(0))[:_FIRST_STEPS], episode["hidden"].values[:_FIRST_STEPS]
    return ours.shape == theirs.shape and np.allclose(ours, theirs, atol=1e-2)


def _player(loaded: LoadedPolicy, agent: int) -> Player:
    for player in loaded._under_test:
        if agent in player.team.agents:
            return player
    raise UsageError(f"Agent {agent} did not learn in this run. Choose one that did.")


def _state_shapes(player: Player, recording: Recording) -> dict[str, tuple[int, ...]]:
    """The shapes of one agent's state. What else the carry holds, such as a previous action, is an input."""
    carry = player.policy.initial_carry()
    shapes = {name: rows.shape[1:] for name, rows in carry.items() if name in recording.names}
    if "hidden" not in shapes:
        raise UsageError("This policy has no recurrent core, so it has no dynamics. Train one with net.core=rnn.")
    return shapes


def _observation(recording: Recording, spec: EnvSpec, agent: int, present: np.ndarray, given: Any) -> Tree:
    """One agent's constant input: the `given` observation, or else the mean of the recorded ones."""
    if given is None:
        names = [name for name, _ in spaces.leaves(spec.observation, "observation")]
        for name in names:
            recording.axes(name)
        means = [recording.read(name, np.s_[:, :, agent])[present].mean(0, float) for name in names]
        given = jax.tree.unflatten(jax.tree.structure(spec.observation), means)
    try:
        return spaces.map_leaves(
            lambda leaf, part: np.asarray_chkfinite(part, np.float32).reshape(leaf.shape), spec.observation, given
        )
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        wanted = jax.tree.map(lambda leaf: list(leaf.shape), spec.observation)
        raise UsageError(f"This policy takes an observation of shape {wanted}, but: {error}") from error


def _bytes_scaled(observation: Tree, player: Player) -> Tree:
    """A mean of bytes is no byte, so a network that has no statistics would not scale it."""
    statistics = player.weights.get("statistics")
    if statistics is not None and statistics.count > 0:
        return observation
    return spaces.map_leaves(
        lambda leaf, part: part / leaf.byte_scale if leaf.dtype == "uint8" else part,
        player.team.game.observation,
        observation,
    )


def _one_step(player: Player, row: int, observation: Tree, split: Callable[[Array], Carry]) -> Callable[[Array], Array]:
    game, start = player.team.game, player.policy.initial_carry()
    timestep = player.team.view(blank_timestep(game)._replace(observation=trees.repeat(observation, game.num_agents)))

    def advance(state: Array) -> Array:
        own = split(state)
        carry = start | trees.repeat(own, len(player.team.agents))
        carry = player.policy.act(player.weights, carry, timestep, jax.random.PRNGKey(0), Control(quiet=True))[0]
        return jnp.concatenate([carry[name][row].ravel() for name in own])

    return advance


def _on_host(function: Callable[[Array], Array]) -> dynamics.Function:
    compiled = jax.jit(function)
    return lambda state: np.asarray(compiled(state.astype(np.float32)), float)
