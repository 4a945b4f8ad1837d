"""What an iteration tells the host about the experience that it collected."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from shoal.contracts.types import Episodes, Mean, Metrics, PerEnv, Transition
from shoal.ops import parallel
from shoal.training.collector import DROPPED, finite, from_environment, stuck


class Report(NamedTuple):
    steps: Array
    episodes: Array
    faulty: Array
    """The first environment that returned a non-finite number, or -1."""
    stuck: Array
    """The first environment that left an agent no legal action, or -1."""
    dropped: Array
    """Episodes that met a non-finite number, if the run goes on without them."""
    metrics: Metrics


def report_steps(totals: PerEnv, rollout: Transition) -> tuple[PerEnv, Report]:
    def accumulate(totals: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        first, reward = step
        totals = jnp.where(first[:, None], 0, totals) + jnp.stack([reward, jnp.ones_like(reward)], -1)
        return totals, totals

    last, running = jax.lax.scan(accumulate, totals.value, (rollout.first, rollout.after.reward.mean(-1)))
    done = rollout.after.done
    # An environment is to blame only if it went wrong before the policy did.
    policy_finite = jnp.cumprod(finite(rollout.action, done.shape), 0).astype(bool)
    faulty = (~finite(from_environment(rollout), done.shape) & policy_finite) | (
        ~finite(rollout.before.observation, done.shape) & rollout.first
    )
    dropped = rollout.extras.get(DROPPED, jnp.zeros_like(done))
    counts = jnp.stack([done, faulty, stuck(rollout.before).any(-1), dropped], -1)
    columns = jnp.concatenate([jnp.where(done[..., None], running, 0), counts], -1, jnp.float32).sum(0)
    returns, lengths, ended, faulty, blocked, dropped = parallel.gathered(columns).T
    metrics = {"return": Mean(returns.sum(), ended.sum()), "length": Mean(lengths.sum(), ended.sum())}
    steps = jnp.int32(len(done) * len(ended))
    report = Report(steps, jnp.int32(ended.sum()), _first(faulty), _first(blocked), jnp.int32(dropped.sum()), metrics)
    return PerEnv(last), report


def _first(counts: Array | None) -> Array:
    return jnp.int32(-1) if counts is None else jnp.where(counts.any(), (counts > 0).argmax(), -1)


def report_episodes(episodes: Episodes, blocked: Array | None) -> Report:
    counted = episodes.finite
    metrics = {
        "return": Mean(jnp.where(counted, episodes.returns, 0).sum(), counted.sum()),
        "length": Mean(jnp.where(counted, episodes.lengths, 0).sum(), counted.sum()),
        "non_finite_episodes": Mean((~counted).sum(), len(counted)),
    }
    return Report(
        episodes.lengths.sum(), jnp.int32(len(counted)), _first(None), _first(blocked), (~counted).sum(), metrics
    )
