"""Running means and variances of pytrees."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from shoal.contracts.spaces import ArraySpec
from shoal.contracts.stored import stored_as
from shoal.contracts.types import Episodes, Moments, TimeStep, Tree, Weights
from shoal.ops import kernels, parallel, trees

_LIMIT = 10.0
_FEWEST_EPISODES = 32
_FEWEST_MISSED = 10


def empty_moments(like: Tree) -> Moments:
    """The moments of no values.

    Args:
        like: One value, or its spec: any pytree whose leaves have a `shape`.

    Returns:
        A count, a mean and a variance, all zero.

    Example:
        >>> ops.empty_moments(jnp.zeros(3)).mean.shape
        (3,)
    """

    def zeros() -> Tree:
        return jax.tree.map(lambda spec: jnp.zeros(spec.shape), like)

    return Moments(jnp.zeros(()), zeros(), zeros())


def update_moments(moments: Moments, values: Tree, valid: Bool[Array, "*batch"]) -> Moments:
    """Adds a batch to running moments (Chan et al. 1979). If it is split over devices, each adds all of it.

    Args:
        moments: The moments of the values so far.
        values: A pytree of arrays with the leading axes of `valid`.
        valid: Which entries count. The others may hold anything.

    Returns:
        The moments of all the values so far.

    Example:
        >>> moments = ops.empty_moments(jnp.zeros(()))
        >>> moments = ops.update_moments(moments, jnp.array([1.0, 5.0, 99.0]), jnp.array([True, True, False]))
        >>> float(moments.mean), float(moments.variance)
        (3.0, 4.0)
    """
    for leaf, mean in zip(jax.tree.leaves(values), jax.tree.leaves(moments.mean), strict=True):
        trees.require_alike(values=leaf.shape, valid_and_one_value=valid.shape + mean.shape)
    batch = measure(values, valid)
    return merge(moments, pool(parallel.gathered(trees.take(batch, None))) if parallel.device_count() > 1 else batch)


def measure(values: Tree, valid: Array) -> Moments:
    """Moments over the leading axes that `valid` has, of the entries where it is true."""
    values = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), values)
    return pool(Moments(valid.astype(jnp.float32), values, jax.tree.map(jnp.zeros_like, values)))


def pool(groups: Moments) -> Moments:
    """The moments of several groups taken together. An empty group is ignored, even if it holds NaN."""
    count = groups.count.sum()

    def average(leaf: Array) -> Array:
        weight = trees.align(groups.count, leaf)
        return jnp.where(weight > 0, weight * leaf, 0).sum(range(groups.count.ndim)) / jnp.maximum(count, 1)

    def centre(leaf: Array) -> Array:
        # Measured from one of the values, so that a constant's mean is exact and it standardises to exactly zero.
        origin = jnp.where(trees.align(groups.count, leaf) > 0, leaf, -jnp.inf).max(range(groups.count.ndim))
        return jnp.where(count > 0, origin + average(leaf - origin), 0)

    mean = jax.tree.map(centre, groups.mean)
    variance = jax.tree.map(lambda v, m, overall: average(v + (m - overall) ** 2), groups.variance, groups.mean, mean)
    return Moments(count, mean, variance)


def merge(first: Moments, second: Moments) -> Moments:
    return pool(jax.tree.map(lambda a, b: jnp.stack([a, b]), first, second))


def negligible(mean: Array, variance: Array, any_unit: bool = True) -> Array | float:
    """The variance that is mere rounding: 1e-8, or with `any_unit`, that share of an array's size if it is below 1."""
    return jnp.clip(1e-8 * jnp.max(mean**2 + variance), 1e-36, 1e-8) if any_unit else 1e-8


def standardise(values: Tree, specs: Tree, moments: Moments | None, any_unit: bool = True) -> Tree:
    """Scales observations to the form that networks take.

    Args:
        values: Observations, with any leading axes.
        specs: Their description, such as `spec.observation`, which says what bytes are divided by.
        moments: Their running moments, if any are kept. No gradient flows into them.
        any_unit: If false, variances below 1e-8 count as rounding even where all the values are tiny.

    Returns:
        With moments, values of zero mean and unit variance, clipped to ten deviations. Without, bytes are scaled.

    Example:
        >>> moments = shoal.Moments(count=2, mean=jnp.full(3, 3.0), variance=jnp.full(3, 4.0))
        >>> ops.standardise(jnp.array([1.0, 3.0, 1e6]), spec.observation, moments).round(3).tolist()
        [-1.0, 0.0, 10.0]
    """

    def plain(leaf: Array, spec: ArraySpec) -> Array:
        return leaf / spec.byte_scale if leaf.dtype == jnp.uint8 else leaf

    if moments is None:
        return jax.tree.map(plain, values, specs)

    def standard(leaf: Array, spec: ArraySpec, mean: Array, variance: Array) -> Array:
        scaled = (leaf - mean) * jax.lax.rsqrt(variance + negligible(mean, variance, any_unit))
        return jnp.where(moments.count > 0, jnp.clip(scaled, -_LIMIT, _LIMIT), plain(leaf, spec))

    return jax.tree.map(standard, values, specs, *jax.lax.stop_gradient((moments.mean, moments.variance)))


def statistics_in(weights: Weights, data: Any = None) -> dict[str, Moments]:
    """The observation statistics among a policy's and a critic's weights.

    Args:
        weights: What `init_weights` gave.
        data: An algorithm's own. If it has any, new statistics start as those of the data.

    Returns:
        `statistics` and `state_statistics`, as far as they are kept.

    Example:
        >>> list(ops.statistics_in({"actor": {}, "statistics": ops.empty_moments(spec.observation)}))
        ['statistics']
    """
    statistics: dict[str, Moments] = {
        name: weights[name] for name in ("statistics", "state_statistics") if name in weights
    }
    return data.statistics(statistics) if data and statistics else statistics


def update_statistics(
    statistics: dict[str, Moments], seen: TimeStep | Episodes, held: Any = False
) -> dict[str, Moments]:
    """Adds observations to whichever statistics are kept. Dead or waiting agents and non-finite episodes do not count.

    Args:
        statistics: What `statistics_in` gave.
        seen: A batch of time steps, or episodes that were asked for with `moments`.
        held: While this is true, time steps leave the policy's own statistics as they are.

    Returns:
        The new statistics.

    Example:
        >>> statistics = {"statistics": ops.empty_moments(spec.observation)}
        >>> int(ops.update_statistics(statistics, steps.before)["statistics"].count)
        8
    """
    if isinstance(seen, Episodes):
        if seen.moments is None:
            return statistics
        finite = seen.moments._replace(count=seen.moments.count * seen.finite)
        return statistics | {"statistics": merge(statistics["statistics"], pool(finite))}
    sources = {
        "statistics": (seen.observation, seen.choosing if held is False else seen.choosing & ~held),
        "state_statistics": (seen.global_state, seen.alive.any(-1)),
    }
    return {name: update_moments(moments, *sources[name]) for name, moments in statistics.items()}


def scale_rewards(
    discounted: Float[Array, "env agent"], moments: Moments, after: TimeStep, gamma: float, any_unit: bool = True
) -> tuple[Float[Array, "env agent"], Moments, Float[Array, "time env agent"]]:
    """Divides rewards by the running deviation of the discounted return (Engstrom et al. 2020).

    Args:
        discounted: Each environment's discounted return so far, at first zero.
        moments: The moments of those returns, at first `empty_moments` of a scalar.
        after: Time steps with axes `time env`, for their `reward` and `done`.
        gamma: The discount factor.
        any_unit: As for `standardise`.

    Returns:
        The next `discounted` and `moments`, and the scaled rewards.

    Example:
        >>> after = shoal.TimeStep(None, jnp.array([[[10.0], [30.0]]]), terminated=jnp.ones((1, 2), bool))
        >>> ops.scale_rewards(jnp.zeros((2, 1)), ops.empty_moments(jnp.zeros(())), after, 0.9)[2].ravel().tolist()
        [1.0, 3.0]
    """
    discounted, running = _discounted_so_far(discounted, after, gamma)
    moments = update_moments(moments, running, jnp.ones(running.shape, bool))
    return discounted, moments, after.reward / return_scale(moments, any_unit)


def _discounted_so_far(discounted: Array, after: TimeStep, gamma: float) -> tuple[Array, Array]:
    """Each episode's rewards, discounted back from the present: for the next rollout, and after each step."""

    def discount(earlier: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, done = step
        running = gamma * earlier + reward
        return jnp.where(done[:, None], 0, running), running

    return jax.lax.scan(discount, discounted, (after.reward, after.done), unroll=kernels.unrolling())


def return_scale(moments: Moments, any_unit: bool = True) -> Float[Array, ""]:
    """What `scale_rewards` divides by, and so what a value that was learnt from its rewards must be multiplied by.

    Args:
        moments: As `scale_rewards` gave them.
        any_unit: As for `standardise`.

    Returns:
        Their deviation, or 1 if returns do not vary. Moments that are NaN give NaN.

    Example:
        >>> float(ops.return_scale(shoal.Moments(count=8, mean=5.0, variance=9.0)))
        3.0
    """
    constant = moments.variance <= negligible(moments.mean, moments.variance, any_unit)
    return jnp.where(constant, 1, jnp.sqrt(moments.variance))


@stored_as("squares", "squares_squared", "rollouts", "quiet_rollouts", "quiet_episodes")
class RecentReturns(NamedTuple):
    """What `forget_stale_returns` has seen since it last forgot. Each is a scalar, and at first zero.

    Args:
        squares: The sum of e, which is the sum of one environment's squared rewards in one rollout.
        squares_squared: The sum of e^2.
        rollouts: How many rollouts there have been.
        quiet_rollouts: How many of the last have had only returns that are smaller than the deviation.
        quiet_episodes: How many episodes ended in those.

    Example:
        >>> nothing_yet = ops.RecentReturns(*jnp.zeros(5))
    """

    squares: Array
    squares_squared: Array
    rollouts: Array
    quiet_rollouts: Array
    quiet_episodes: Array


def forget_stale_returns(
    recent: RecentReturns, discounted: Float[Array, "env agent"], moments: Moments, after: TimeStep, gamma: float
) -> tuple[RecentReturns, Moments]:
    """Empties the moments of `scale_rewards` once the large rewards that set them have ceased. Call it first.

    Otherwise large early rewards would shrink all later ones for good. Every return must have been smaller than the
    deviation for 32 episodes, and one for each environment, so that a reward at an episode's end is seen. And that
    must be no chance, as it is between rare jackpots: at their earlier rate, ten large rewards would have come by now.
    Their number so far is taken to be (sum of e)^2 / (sum of e^2). A rollout with no reward proves nothing.

    Args:
        recent: What the last call gave.
        discounted: Each environment's discounted return so far, as `scale_rewards` last gave it.
        moments: The moments of those returns, as `scale_rewards` last gave them.
        after: Time steps with axes `time env`, for their `reward` and `done`.
        gamma: The discount factor.

    Returns:
        The next `recent`, and the moments to give to `scale_rewards`.

    Example:
        >>> after = shoal.TimeStep(None, jnp.ones((16, 2, 1)), terminated=jnp.ones((16, 2), bool))
        >>> recent = ops.RecentReturns(2e7, 2e13, 1.0, 0.0, 0.0)  # One rollout had twenty rewards of -1000.
        >>> moments = shoal.Moments(count=500.0, mean=-900.0, variance=1e6)
        >>> float(ops.forget_stale_returns(recent, jnp.zeros((2, 1)), moments, after, 0.9)[1].count)
        0.0
    """
    _, running = _discounted_so_far(discounted, after, gamma)
    each_env = [jnp.abs(running).max((0, 2)), after.done.sum(0, jnp.float32), jnp.square(after.reward).sum((0, 2))]
    sizes, ended, squares = parallel.gathered(jnp.stack(each_env, -1)).T
    quiet, paid = sizes.max() < jnp.sqrt(moments.variance), jnp.float32(sizes.max() > 0)
    latest = RecentReturns(squares.sum(), jnp.square(squares).sum(), paid, paid, paid * ended.sum())
    recent = jax.tree.map(jnp.add, recent, latest)
    recent = recent._replace(quiet_rollouts=quiet * recent.quiet_rollouts, quiet_episodes=quiet * recent.quiet_episodes)
    large_rewards, earlier = recent.squares**2 / recent.squares_squared, recent.rollouts - recent.quiet_rollouts
    missed = large_rewards * recent.quiet_rollouts / jnp.maximum(earlier, 1)
    stale = (recent.quiet_episodes >= max(len(ended), _FEWEST_EPISODES)) & (missed >= _FEWEST_MISSED)
    afresh = latest._replace(quiet_rollouts=0 * paid, quiet_episodes=0 * paid)
    return trees.select(stale, afresh, recent), moments._replace(count=jnp.where(stale, 0, moments.count))


def masked_mean(values: Array, valid: Bool[Array, "..."]) -> Float[Array, ""]:
    """The mean of some entries, such as those of living agents.

    Args:
        values: Any array.
        valid: An array of the same shape, true for the entries that count.

    Returns:
        Their mean, or 0 if there are none.

    Example:
        >>> float(ops.masked_mean(jnp.array([1.0, 3.0, jnp.nan]), jnp.array([True, True, False])))
        2.0
    """
    trees.require_alike(values=values.shape, valid=valid.shape)
    return jnp.where(valid, values, 0).sum() / jnp.maximum(valid.sum(), 1)
