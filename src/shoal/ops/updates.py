"""Runs of updates whose number is decided as the program runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from shoal.contracts.types import Mean, Metrics, Tree, counted
from shoal.ops import parallel, trees
from shoal.ops.transitions import Batch, ReplayState


class _Progress(NamedTuple):
    state: Tree
    metrics: dict[str, Mean]


def repeat_updates(
    update: Callable[[Array, Tree], tuple[Tree, Metrics]], count: Array | int, state: Tree
) -> tuple[Tree, dict[str, Mean]]:
    """Applies an update a number of times that may be traced, may be zero, and may differ between seeds.

    Args:
        update: From the update's index and a state to the next state and its metrics.
        count: How many times.
        state: Any pytree.

    Returns:
        The last state, and each metric as a mean over the updates that ran.

    Example:
        >>> state, metrics = ops.repeat_updates(lambda index, x: (2 * x, {"x": x}), 3, jnp.float32(1))
        >>> float(state), float(metrics["x"].total), int(metrics["x"].count)
        (8.0, 7.0, 3)
    """

    @jax.jit  # So that finding the metrics' names does not trace it a second time.
    def once(index: Array, state: Tree) -> _Progress:
        state, metrics = update(index, state)
        return _Progress(state, counted(metrics))

    def advance(index: Array, so_far: _Progress) -> _Progress:
        state, metrics = once(index, so_far.state)
        following = _Progress(state, jax.tree.map(jnp.add, so_far.metrics, metrics))
        return parallel.where_due(index < wanted, following, so_far)

    wanted = jnp.int32(count)
    start = _Progress(state, trees.zeros(once.eval_shape(jnp.int32(0), state).metrics))
    return jax.lax.fori_loop(jnp.int32(0), parallel.across_seeds(wanted), advance, start)


Update = Callable[[Any, Batch, Array], tuple[Any, Metrics]]


def delayed_updates(
    update_critics: Update,
    update_actor: Update,
    agent: Tree,
    replay: ReplayState,
    key: Array,
    *,
    ready: Bool[Array, ""],
    updates: int,
    batch_size: int,
    actor_delay: int,
    actor_steps: int = 1,
) -> tuple[Tree, dict[str, Mean]]:
    """Updates critics on replayed batches, and now and then the actor on the same batch (Fujimoto et al. 2018).

    Args:
        update_critics: From the agent, a batch, and standard Normal noise shaped like its actions, to the next agent
            and its metrics.
        update_actor: Likewise.
        agent: A pytree whose `critics` are a `TrainState`.
        replay: What to sample from.
        key: For the batches and the noise.
        ready: Unless it is true, nothing is updated.
        updates: How many critic updates.
        batch_size: Transitions in each.
        actor_delay: The actor has its turn whenever the critics' steps, over the whole run, are a multiple of this.
        actor_steps: Updates in each of its turns.

    Returns:
        The agent, and each metric as a mean over the updates that ran.

    Example:
        >>> class Agent(NamedTuple):
        ...     critics: ops.TrainState
        >>> sgd, buffer = ops.Optimiser(0.1, "sgd"), ops.ReplayBuffer(spec, 100, num_envs=2, length=4)
        >>> _, metrics = ops.delayed_updates(
        ...     lambda agent, batch, noise: (Agent(sgd.step(agent.critics, 1.0)), {}),
        ...     lambda agent, batch, noise: (agent, {"actor_loss": 0.0}),
        ...     Agent(sgd.init(jnp.zeros(()))), buffer.add(buffer.init(), steps), key,
        ...     ready=True, updates=6, batch_size=4, actor_delay=2,
        ... )
        >>> int(metrics["actor_loss"].count)
        3
    """
    sample_key, noise_key = jax.random.split(key)
    places = replay.sample(sample_key, (updates, batch_size))
    # Drawn at once, which is much faster: a row for each critic update, then one for each actor step.
    most_actor_steps = -(-updates // actor_delay) * actor_steps
    action = jax.eval_shape(replay.take, places[0]).action
    noise = jax.random.normal(noise_key, (updates + most_actor_steps, *action.shape))

    def update(index: Array, agent: Tree) -> tuple[Tree, Metrics]:
        batch = replay.take(places[index])
        agent, metrics = update_critics(agent, batch, noise[index])
        first_row = updates + index // actor_delay * actor_steps
        agent, actor_metrics = repeat_updates(
            lambda step, agent: update_actor(agent, batch, noise[first_row + step]),
            jnp.where(agent.critics.steps % actor_delay == 0, actor_steps, 0),
            agent,
        )
        return agent, metrics | actor_metrics

    return repeat_updates(update, jnp.where(ready, updates, 0), agent)
