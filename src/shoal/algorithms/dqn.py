"""Q-learning from replay, with a target network (Mnih et al. 2015).

It replays sequences, which may be one step long. For a team it is IQL (Tan 1993), or with a mixer VDN (Sunehag et al.
2018) or QMIX (Rashid et al. 2018).
"""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from shoal import (
    Behaviour,
    Clock,
    EnvSpec,
    Latest,
    Metrics,
    Moments,
    Steps,
    Transition,
    Tree,
    UsageError,
    Weights,
    ops,
    stored_as,
)
from shoal.algorithms import QLearning, QSettings
from shoal.networks import QPolicy
from shoal.ops import trees
from shoal.settings import Code, Config, Count, Fraction, Horizon, NonNegative, Positive, Whole, load_code

Errors = Float[Array, "time sequence agent"]
_MOST_REPLAY_BYTES = 2**31
"""The observations that a default buffer may grow to hold, as the budget grows."""
_TRACE_OF_A_CORE = 8
"""A core learns what to remember only from gradients that run back in time."""


class DQNSettings(QSettings):
    """The `algo.*` settings of DQN, IQL, VDN and QMIX.

    Example:
        >>> shoal.algorithms.DQNSettings(burn_in=4, trace=16, n_step=3).sequence_length
        22
    """

    burn_in: Whole = 0
    """Steps at the start of a replayed sequence that only warm up the carry."""
    trace: Whole = 0
    """Steps after those, which are trained. 0 stands for `algo.period`, and with a core for at least 8."""
    period: Count = 1
    """Steps between the starts of sequences, and in each environment in each iteration."""
    n_step: Count = 3
    """Rewards in a target before it bootstraps."""
    cut_margin: NonNegative | None = 3.0
    """End a return before an action that is worse than the best by this many typical TD errors. `null` never does."""
    double_q: bool = True
    """The online network picks the next action, and the target network values it. Else the target does both."""
    batch_size: Count = 64
    """Sequences in each update."""
    updates_per_step: Positive = 1 / 8
    """Updates for each step that enters replay."""
    target_period: Count = 100
    """Updates between copies into the target network."""
    buffer_size: Count = 100_000
    """Steps that replay holds."""
    warmup_steps: Horizon = 2000
    """Steps in replay before learning starts."""
    hindsight: Fraction = 0.8
    """On a task with goals: the share of replayed steps whose goal is replaced by one that was achieved later."""
    hold: Count = 1
    """The most iterations for which an environment keeps a random action. Long holds are rare."""
    transform: Code | None = None
    """`file.py:name` of a JAX function `(sequences, key) -> sequences`, applied to each sampled batch."""

    @property
    def sequence_length(self) -> int:
        """Steps in a replayed sequence. It runs on after the trace, so that each trained step has all n rewards."""
        return self.burn_in + self.trace + self.n_step - 1

    def derived_values(self, config: Config) -> dict[str, Any]:
        shortest = 1 if config.net.core == "none" else _TRACE_OF_A_CORE
        return super().derived_values(config) | {"algo.trace": self.trace or max(self.period, shortest)}

    def check_run(self, config: Config, spec: EnvSpec) -> None:
        super().check_run(config, spec)
        if self.period > self.trace:
            raise UsageError(
                f"algo.period={self.period} is over algo.trace={self.trace}, so some steps would never be trained."
            )
        iteration = config.num_envs * self.period
        before_learning = max(self.warmup_steps, config.num_envs * self.sequence_length)
        needed = math.ceil(before_learning / iteration) * iteration
        if self.buffer_size < needed:
            raise UsageError(
                f"algo.buffer_size must hold the warm-up, algo.warmup_steps={self.warmup_steps}, and at least a "
                f"sequence from each environment. Raise it to {needed:,}."
            )

    def gpu_factor(self, config: Config) -> int:
        sequences = config.num_envs * (self.burn_in + max(self.trace, self.period, _TRACE_OF_A_CORE) + self.n_step)
        return self.gpu_factor_for_replay(self.buffer_size, max(self.warmup_steps, sequences))

    def widened_values(self, config: Config, spec: EnvSpec, wider: float, larger: int) -> dict[str, Any]:
        affordable = _MOST_REPLAY_BYTES // (2 * spec.num_agents * trees.size_in_bytes(spec.observation))
        return super().widened_values(config, spec, wider, larger) | {
            "algo.batch_size": self.batch_size * larger,
            "algo.updates_per_step": self.updates_per_step / larger,
            "algo.warmup_steps": self.warmup_steps * larger,
            "algo.buffer_size": max(self.buffer_size, min(self.buffer_size * larger, affordable)),
        }

    def notices(self, config: Config) -> Iterator[str]:
        yield from super().notices(config)
        if self.warmup_steps >= config.steps:
            yield f"Nothing will be learnt: algo.warmup_steps={self.warmup_steps} takes the whole budget."
        if config.net.core != "none" and self.trace == 1:
            yield "Warning: with algo.trace=1 no gradient runs back in time, so the core cannot learn what to remember."
        if config.net.core == "none" and self.burn_in:
            yield "Without a core, algo.burn_in only costs time. Set it to 0."


@stored_as("online", "target", "statistics", "replay", "updates_owed", "held")
class DQNState(NamedTuple):
    online: dict[str, ops.TrainState]
    target: Weights
    statistics: dict[str, Moments]
    replay: Tree
    updates_owed: Array
    held: ops.HeldDraws | None = None


class Learning(NamedTuple):
    """What each update changes."""

    online: dict[str, ops.TrainState]
    target: Weights
    priorities: Array


class DQN(QLearning):
    """Deep Q-learning (Mnih et al. 2015), with double Q (van Hasselt et al. 2016) and n-step targets.

    Args:
        config: The run's settings.
        spec: The environment's description.

    Example:
        >>> sorted(jax.eval_shape(shoal.make_algorithm("qmix", "gymnax/CartPole-v1").init_weights, key))
        ['actor', 'mixer', 'statistics']
    """

    Settings = DQNSettings
    defaults: ClassVar[dict[str, Any]] = {"steps": 500_000, "num_envs": 16}
    replays = True
    tolerates_lag = True
    settings: DQNSettings

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        settings = self.settings
        architecture, feedback = self.policy.architecture, settings.previous_action_reward
        self.policy = QPolicy(architecture, spec, feedback, settings.duelling, self.unscale)
        self.rollout = Steps(settings.period)
        self.buffer = ops.SequenceBuffer(
            spec,
            jax.eval_shape(self.policy.initial_carry),
            settings.buffer_size,
            config.num_envs,
            settings.period,
            settings.sequence_length,
            frames_once=config.frames_once,
            global_state=bool(self.mixer and self.mixer.sees_state),
            hindsight=settings.hindsight,
            first_trained=settings.burn_in,
        )

    def sample(self, replay: Tree, priorities: Array, key: Array) -> tuple[Array, Array]:
        """The indices of a batch of sequences, and each one's weight in the loss."""
        size = self.settings.batch_size
        return self.buffer.sample_uniformly(replay, key, size), jnp.ones(size)

    def reprioritised(self, priorities: Array, indices: Array, errors: Errors) -> Array:
        """The priorities, once the sequences at those indices have had those errors."""
        return priorities

    def rescale(self, returns: Array) -> Array:
        """Converts returns from the reward's units to the network's."""
        return returns

    def unscale(self, values: Array) -> Array:
        """Converts values from the network's units to the reward's."""
        return values

    def recorded_layers(self, weights: Weights, step: Transition) -> dict[str, Array]:
        layers = super().recorded_layers(weights, step)
        return {name: self.unscale(layer) if name == "mixer.value" else layer for name, layer in layers.items()}

    def init(self, weights: Weights, key: Array) -> DQNState:
        online = self.init_online(weights)
        statistics = ops.statistics_in(weights, self.data)
        held = ops.HeldDraws.empty(self.config.num_envs) if self.settings.hold > 1 else None
        return DQNState(online, self.params(online), statistics, self.buffer.init(), jnp.zeros(()), held)

    def ask(self, state: DQNState, clock: Clock) -> tuple[DQNState, Behaviour]:
        state, behaviour = super().ask(state, clock)
        if self.settings.hold == 1:
            return state, behaviour
        held = state.held.advanced(clock.key, self.settings.hold)
        return state._replace(held=held), behaviour._replace(control=behaviour.control._replace(seed=held.seed))

    def tell(self, state: DQNState, behaviour: Behaviour, steps: Transition, clock: Clock) -> tuple[DQNState, Metrics]:
        settings, buffer = self.settings, self.buffer
        replay = buffer.add(state.replay, steps)
        statistics = ops.update_statistics(state.statistics, buffer.as_replayed(steps.before))
        stored = buffer.steps_in(replay)
        ready = (stored >= settings.warmup_steps) & (stored >= buffer.fewest_steps)
        due, owed = jnp.divmod(state.updates_owed + ready * settings.updates_per_step * steps.first.size, 1)

        def update(index: Array, learning: Learning) -> tuple[Learning, Metrics]:
            online, target, priorities = learning
            sample_key, transform_key = jax.random.split(jax.random.fold_in(clock.key, index))
            indices, importance = self.sample(replay, priorities, sample_key)
            batch = buffer.take(replay, indices)
            if self.data:
                batch, indices, importance = self._with_data(replay, indices, importance, sample_key)
            if settings.transform:
                batch = ops.augmented(batch, load_code(settings.transform), transform_key)
            noise = self.policy.network.draw_noise(jax.random.fold_in(sample_key, 1), batch.first.shape)
            differentiate = ops.grad(self._loss, has_aux=True)
            dropout = self.dropout(jax.random.fold_in(sample_key, 2))
            gradients, (errors, metrics) = differentiate(
                self.params(online), target, statistics, batch, importance, noise, dropout
            )
            online = self.stepped(online, gradients, clock)
            target = trees.select(online["actor"].steps % settings.target_period == 0, self.params(online), target)
            return Learning(online, target, self.reprioritised(priorities, indices, errors[:, : len(indices)])), metrics

        learnt, metrics = ops.repeat_updates(update, due, Learning(state.online, state.target, replay.priorities))
        replay = buffer.with_priorities(replay, learnt.priorities)
        counts = {"updates": Latest(learnt.online["actor"].steps), "buffer_size": Latest(stored)}
        return DQNState(learnt.online, learnt.target, statistics, replay, owed, state.held), {**metrics, **counts}

    def _with_data(self, replay: Tree, indices: Array, importance: Array, key: Array) -> tuple[Any, Array, Array]:
        """A batch that ends with the data's share, the indices that are left to replay, and the weights of all."""
        indices, own = self.data.drawn_among(indices, key), self.data.replayed(len(indices))
        batch = self.buffer.take(replay, indices, self.data)
        told = self.policy.remember(batch.carry, self.data.steps(indices - 1).action)
        carry = trees.select(jnp.arange(len(indices)) < own, batch.carry, told)
        return batch._replace(carry=carry), indices[:own], importance.at[own:].set(importance[:own].mean())

    def _loss(
        self,
        params: Weights,
        target: Weights,
        statistics: Weights,
        batch: ops.Sequences,
        importance: Array,
        noise: Tree = None,
        dropout: Weights | None = None,
    ) -> tuple[Array, tuple[Errors, Metrics]]:
        """The mean of error^2 / 2, and beside it the errors and metrics."""
        settings = self.settings
        errors, q, hidden = self._td_errors(params | statistics | (dropout or {}), target | statistics, batch, noise)
        cost, alive = settings.activity_cost(hidden), batch.before.alive[settings.burn_in :][: settings.trace]
        loss = jnp.mean(importance[:, None] * 0.5 * errors**2)
        loss = loss if cost is None else loss + ops.masked_mean(importance[:, None] * cost, alive)
        return loss, (errors, {"loss": loss, "q_value": self.unscale(q).mean(), "td_error": jnp.abs(errors).mean()})

    def _td_errors(
        self, online: Weights, target: Weights, batch: ops.Sequences, noise: Tree = None
    ) -> tuple[Errors, Array, Array]:
        """Over the trace: the n-step return of Mix'(Q'(s', a*)) less Mix(Q(s, a)), then that, and the activity."""
        settings, steps = self.settings, batch.during(slice(self.settings.burn_in, None))
        # A resumed Python environment starts an episode without having ended the last. That is a truncation too.
        terminated = steps.after.terminated
        truncated = (steps.after.truncated | jnp.roll(steps.first, -1, 0)) & ~terminated
        steps = steps._replace(after=steps.after._replace(truncated=truncated))
        uncut = settings.cut_margin is None or settings.n_step == 1
        if uncut and settings.trace == 1 and not batch.carry and type(self).next_value is QLearning.next_value:
            return self._td_errors_from_ends(online, target, steps)

        now, lagging = (self.unroll(each, batch, noise, settings.burn_in) for each in (online, target))
        choosing = self.without_dropout(now, batch, noise, settings.burn_in) if settings.double_q else lagging
        next_value = self.unscale(self.next_value(choosing, lagging, steps))
        reward, value = self.reward(steps.after), self.unscale(self.taken_value(lagging, steps))
        cuts = ops.trace_cuts(reward, value, next_value, terminated, settings.gamma, settings.cut_margin)
        returns = ops.n_step_returns(reward, next_value, terminated, truncated, settings.gamma, settings.n_step, cuts)
        taken = self.taken_value(now, steps)
        return trees.take((self.rescale(returns) - taken, taken, now.hidden), slice(settings.trace))

    def _td_errors_from_ends(
        self, online: Weights, target: Weights, steps: ops.Sequences
    ) -> tuple[Errors, Array, Array]:
        """The same, where nothing needs the values on a return's way. Networks then see only its two ends."""
        settings, after, start = self.settings, steps.after, steps.during(slice(1))
        last = after.done.at[-1].set(True).argmax(0)
        end = trees.take(after, (last[None], jnp.arange(len(last))))
        now, lagging = self.unroll(online, start), self.unroll(target, start._replace(before=end))
        choosing = lagging
        if settings.double_q:
            ending = start._replace(before=end)
            choosing = self.without_dropout(self.unroll(jax.lax.stop_gradient(online), ending), ending)
        reward = self.reward(after)
        value = self.unscale(self.mixed(target, ops.double_q(choosing.q, lagging.q, end.action_mask), end))
        value = jnp.broadcast_to(value, reward.shape)
        returns = ops.n_step_returns(reward, value, after.terminated, after.truncated, settings.gamma, settings.n_step)
        taken = self.taken_value(now, start)
        return self.rescale(returns[:1]) - taken, taken, now.hidden
