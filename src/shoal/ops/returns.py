"""Targets for value learning. Index t is the step from observation t to the one after it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from shoal.contracts.types import Metrics, TimeStep, Tree
from shoal.ops import kernels, parallel, trees
from shoal.ops.distributions import masked
from shoal.ops.parallel import across_seeds

_SLOPE = 1e-3


def td_target(after: TimeStep, next_value: Float[Array, "*batch agent"], gamma: float) -> Float[Array, "*batch agent"]:
    """The one-step target r + gamma (1 - terminated) V(s'). A truncation keeps its future (Pardo et al. 2018).

    Args:
        after: The time steps that followed, for their `reward` and `terminated`.
        next_value: The value of each.
        gamma: The discount factor.

    Returns:
        The target for each step and agent.

    Example:
        >>> after = shoal.TimeStep(None, reward=jnp.ones((2, 1)), terminated=jnp.array([False, True]))
        >>> ops.td_target(after, jnp.full((2, 1), 10.0), gamma=0.5).tolist()
        [[6.0], [1.0]]
    """
    trees.require_alike(reward=after.reward.shape, next_value=next_value.shape)
    trees.require_alike(reward_without_agents=after.reward.shape[:-1], terminated=after.terminated.shape)
    return after.reward + gamma * jnp.where(after.terminated[..., None], 0, next_value)


def critic_regression(values: Float[Array, "critic *batch"], target: Float[Array, "*batch"]) -> tuple[Array, Metrics]:
    """The sum over critics of mean (Q - y)^2. No gradient flows into the target.

    Args:
        values: Each critic's estimates.
        target: What they should have been.

    Returns:
        The loss, and the metrics `critic_N_loss` and `critic_N_value`.

    Example:
        >>> loss, metrics = ops.critic_regression(jnp.array([[1.0], [5.0]]), jnp.array([2.0]))
        >>> float(loss), float(metrics["critic_2_loss"])
        (10.0, 9.0)
    """
    trees.require_alike(each_critics_values=values.shape[1:], target=target.shape)
    losses = [jnp.mean((value - jax.lax.stop_gradient(target)) ** 2) for value in values]
    metrics = {f"critic_{number}_loss": loss for number, loss in enumerate(losses, 1)}
    metrics |= {f"critic_{number}_value": value.mean() for number, value in enumerate(values, 1)}
    return sum(losses, jnp.zeros(())), metrics


def gae(
    reward: Float[Array, "time env agent"],
    value: Float[Array, "time env agent"],
    next_value: Float[Array, "time env agent"],
    terminated: Bool[Array, "time env"],
    done: Bool[Array, "time env"],
    gamma: float,
    lambda_: float | Float[Array, "time env agent"],
    acts_next: Bool[Array, "time env agent"] | None = None,
) -> Float[Array, "time env agent"]:
    """Generalised advantage estimation (Schulman et al. 2016).

    delta_t = r_t + gamma (1 - terminated_t) V'_t - V_t, and A_t = delta_t + gamma lambda (1 - done_t) A_{t+1}.

    Args:
        reward: The reward of each step.
        value: The value of the observation before each step.
        next_value: The value of the observation after it, as `next_values` gives.
        terminated: Where nothing more could have been earned.
        done: Where an episode ended in either way.
        gamma: The discount factor.
        lambda_: The decay of the trace, for all steps or for each.
        acts_next: In a game of turns, the `acting` after each step. Elsewhere gamma and lambda are 1, so the sums run
            over each agent's own turns, with the rewards between them added up.

    Returns:
        The advantage of each step and agent.

    Example:
        >>> reward, never = jnp.array([0.0, 1.0]).reshape(2, 1, 1), jnp.zeros((2, 1), bool)
        >>> ops.gae(reward, 0 * reward, 0 * reward, never, never, gamma=0.5, lambda_=1.0).ravel().tolist()
        [0.5, 1.0]
    """
    trees.require_alike(reward=reward.shape, value=value.shape, next_value=next_value.shape)
    trees.require_alike(reward_without_agents=reward.shape[:-1], terminated=terminated.shape, done=done.shape)

    def on_own_turn(factor: Array | float) -> Array | float:
        return factor if acts_next is None else jnp.where(acts_next, factor, 1)

    delta = reward + on_own_turn(gamma) * jnp.where(terminated[..., None], 0, next_value) - value
    decay = jnp.broadcast_to(on_own_turn(gamma * lambda_), delta.shape)

    def back(later: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        delta, done, decay = step
        advantage = delta + decay * jnp.where(done[..., None], 0, later)
        return advantage, advantage

    steps = delta, done, decay
    return jax.lax.scan(back, jnp.zeros_like(delta[0]), steps, reverse=True, unroll=kernels.unrolling())[1]


def lambda_returns(
    reward: Float[Array, "time env agent"],
    next_value: Float[Array, "time env agent"],
    terminated: Bool[Array, "time env"],
    done: Bool[Array, "time env"],
    gamma: float,
    lambda_: float | Float[Array, "time env agent"],
) -> Float[Array, "time env agent"]:
    """The lambda-return G_t = r_t + gamma ((1 - lambda) V'_t + lambda G_{t+1}) (Peng and Williams 1996).

    After a truncation and after the last row, V'_t stands for G_{t+1}.

    Args:
        reward: The reward of each step.
        next_value: The value of the observation after it, as `next_values` gives.
        terminated: Where nothing more could have been earned.
        done: Where an episode ended in either way.
        gamma: The discount factor.
        lambda_: The decay of the trace, for all steps or for each.

    Returns:
        The return of each step and agent.

    Example:
        >>> ones, never = jnp.ones((2, 1, 1)), jnp.zeros((2, 1), bool)
        >>> ops.lambda_returns(ones, 8 * ones, never, never, gamma=0.5, lambda_=0.5).ravel().tolist()
        [4.25, 5.0]
    """
    # Within an episode this is V_t. Where one starts it cancels, so any finite number will do.
    value = jnp.where(jnp.roll(done, 1, 0)[..., None], 0, jnp.roll(next_value, 1, 0)).at[0].set(0)
    return value + gae(reward, value, next_value, terminated, done, gamma, lambda_)


class _Filling(NamedTuple):
    values: Tree
    pending: Bool[Array, "time env"]


def next_values(
    values: Tree, truncated: Bool[Array, "time env"], evaluate: Callable[[tuple[Array, Array]], Tree]
) -> Tree:
    """For each step, the value of the observation that followed it in the same episode.

    That is the next row of `values`, except after a truncation and after the last row. A CPU evaluates only those, so
    its cost grows with the truncations. An accelerator evaluates every row, rather than wait for its host.

    Args:
        values: The values of the observation before each step, with axes `time env`.
        truncated: Where an episode was cut short.
        evaluate: From indices `(time, env)`, one for each environment, to the values of those steps' `after`.

    Returns:
        Values like `values`. Those after a termination mean nothing.

    Example:
        >>> values, truncated = jnp.array([[1], [2], [3]]), jnp.array([[True], [False], [False]])
        >>> ops.next_values(values, truncated, lambda index: 10 * values[index]).ravel().tolist()
        [10, 3, 30]
    """
    env = jnp.arange(truncated.shape[1])
    if len(truncated) == 1:  # `values` is then not needed, and so is never computed.
        return trees.take(evaluate((jnp.zeros_like(env), env)), None)

    start = _Filling(jax.tree.map(lambda rows: jnp.roll(rows, -1, 0), values), truncated.at[-1].set(True))
    if not kernels.on_cpu():
        every_step = jax.vmap(lambda time: evaluate((jnp.full_like(env, time), env)))(jnp.arange(len(truncated)))
        return trees.select(start.pending, every_step, start.values)

    def fill(loop: _Filling) -> _Filling:
        index = (loop.pending.argmax(0), env)
        found = trees.select(loop.pending[index], evaluate(index), trees.take(loop.values, index))
        filled = jax.tree.map(lambda rows, row: rows.at[index].set(row), loop.values, found)
        return _Filling(filled, loop.pending.at[index].set(False))

    return jax.lax.while_loop(lambda loop: across_seeds(loop.pending.any()), fill, start).values


def n_step_returns(
    reward: Float[Array, "time env agent"],
    next_value: Float[Array, "time env agent"],
    terminated: Bool[Array, "time env"],
    truncated: Bool[Array, "time env"],
    gamma: float,
    n: int,
    cuts: Bool[Array, "time env agent"] | bool = False,
) -> Float[Array, "time env agent"]:
    """The n-step return r_t + ... + gamma^(n-1) r_{t+n-1} + gamma^n V'_{t+n-1}, shorter where episodes or rows end.

    Args:
        reward: The reward of each step.
        next_value: The value of the observation after each step.
        terminated: Where nothing more could have been earned.
        truncated: Where an episode was cut short.
        gamma: The discount factor.
        n: Rewards in a return before it bootstraps (Sutton and Barto 2018, chapter 7).
        cuts: The steps after which a return bootstraps sooner, as `trace_cuts` gives.

    Returns:
        The return of each step and agent.

    Example:
        >>> ones, never = jnp.ones((3, 1, 1)), jnp.zeros((3, 1), bool)
        >>> ops.n_step_returns(ones, 8 * ones, never, never, gamma=0.5, n=2).ravel().tolist()
        [3.5, 3.5, 5.0]
    """
    trees.require_alike(reward=reward.shape, next_value=next_value.shape)
    trees.require_alike(reward_without_agents=reward.shape[:-1], terminated=terminated.shape, truncated=truncated.shape)
    stops = truncated.at[-1].set(True)[..., None] | cuts
    future = next_value
    for _ in range(n):
        total = reward + gamma * jnp.where(terminated[..., None], 0, future)
        future = jnp.where(stops, next_value, jnp.roll(total, -1, 0))
    return total


def trace_cuts(
    reward: Float[Array, "time env agent"],
    value: Float[Array, "time env agent"],
    next_value: Float[Array, "time env agent"],
    terminated: Bool[Array, "time env"],
    gamma: float,
    margin: float | None,
) -> Bool[Array, "time env agent"]:
    """The steps after which a return should bootstrap, because the next action is clearly worse than the best.

    That is where V'_t - Q(s_t+1, a_t+1) is over `margin` times the root mean square of all the one-step errors
    r + gamma V' - Q, on every device. So it cuts more as values become exact. A margin of 0 is Watkins's (1989) rule,
    which also cuts wherever noise has reordered two nearly equal actions, and so learns more slowly.

    Args:
        reward: The reward of each step.
        value: Q of the action that was taken at each step.
        next_value: V' of the best action after it, as `next_values` gives.
        terminated: Where nothing more could have been earned.
        gamma: The discount factor.
        margin: With `None`, nothing is cut.

    Returns:
        A flag for each step and agent. It means nothing at the last step of an episode, or of the rows.

    Example:
        >>> reward, value = jnp.array([[[0.0], [0.0]], [[0.9], [-9.0]]]), jnp.array([[[1.0], [1.0]], [[0.8], [-9.0]]])
        >>> ended = jnp.array([[False, False], [True, True]])
        >>> ops.trace_cuts(reward, value, jnp.ones((2, 2, 1)), ended, gamma=1.0, margin=5.0)[0].tolist()
        [[False], [True]]
    """
    trees.require_alike(reward=reward.shape, value=value.shape, next_value=next_value.shape)
    if margin is None:
        return jnp.zeros(value.shape, bool)
    value, next_value = jax.lax.stop_gradient((value, next_value))
    errors = reward + gamma * jnp.where(terminated[..., None], 0, next_value) - value
    noise = jnp.sqrt(parallel.sum_over_devices(jnp.mean(errors**2)) / parallel.device_count())
    return next_value - jnp.roll(value, -1, 0) > margin * noise


def chosen_values(q_values: Float[Array, "... choice"], action: Int[Array, "..."]) -> Float[Array, "..."]:
    """Picks the value Q(s, a) of each action from the values Q(s, .) of all choices.

    Args:
        q_values: Q-values, with the choices on the last axis.
        action: An index into them.

    Returns:
        The value of each action.

    Example:
        >>> ops.chosen_values(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1, 0])).tolist()
        [2.0, 3.0]
    """
    trees.require_alike(q_values_without_choices=q_values.shape[:-1], action=action.shape)
    return jnp.where(action[..., None] == jnp.arange(q_values.shape[-1]), q_values, 0).sum(-1)


def double_q(online: Float[Array, "... choice"], target: Array, mask: Bool[Array, "... choice"]) -> Float[Array, "..."]:
    """The target network's value of the legal action that the online network prefers (van Hasselt et al. 2016).

    Args:
        online: The online network's Q-values.
        target: The target network's Q-values.
        mask: Which actions are legal.

    Returns:
        One value in place of the last axis.

    Example:
        >>> float(ops.double_q(jnp.array([1.0, 9.0, 2.0]), jnp.array([30.0, 9.0, 20.0]), jnp.array([1, 0, 1])))
        20.0
    """
    return chosen_values(target, masked(online, mask).argmax(-1))


def signed_hyperbolic(x: Array) -> Array:
    """The value rescaling h(x) = sign(x) (sqrt(|x| + 1) - 1) + 0.001 x (Pohlen et al. 2018).

    Args:
        x: Values in the reward's units.

    Returns:
        The rescaled values.

    Example:
        >>> round(float(ops.signed_hyperbolic(jnp.float32(8))), 3)
        2.008
    """
    return x / (jnp.sqrt(jnp.abs(x) + 1) + 1) + _SLOPE * x


def signed_parabolic(y: Array) -> Array:
    """The inverse of `signed_hyperbolic`, arranged so that float32 loses nothing to cancellation.

    Args:
        y: Rescaled values.

    Returns:
        The values in the reward's units.

    Example:
        >>> round(float(ops.signed_parabolic(jnp.float32(2.008))), 3)
        8.0
    """
    linear = 1 + 2 * _SLOPE
    root = 2 * jnp.abs(y) / (linear + jnp.sqrt(linear**2 + 4 * _SLOPE * jnp.abs(y)))
    return jnp.sign(y) * root * (root + 2)
