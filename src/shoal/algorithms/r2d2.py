"""Recurrent replay distributed DQN (Kapturowski et al. 2019). A team's agents learn independently."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from shoal import (
    Algorithm,
    Behaviour,
    Carry,
    Clock,
    Control,
    Discrete,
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
from shoal.networks import Architecture, QPolicy
from shoal.ops import trees
from shoal.settings import (
    ActivitySettings,
    Code,
    Config,
    Count,
    Fraction,
    GradientSettings,
    Horizon,
    Positive,
    Whole,
    load_code,
)


class R2D2Settings(ActivitySettings, GradientSettings):
    """The `algo.*` settings of R2D2.

    Example:
        >>> paper = shoal.algorithms.R2D2Settings(burn_in=40, trace=80, period=40, gamma=0.997)
    """

    burn_in: Whole = 8
    """Steps at the start of a replayed sequence that only warm up the carry."""
    trace: Count = 16
    """Steps after those, which are trained."""
    period: Count = 8
    """Steps between the starts of sequences, and in each environment in each iteration."""
    n_step: Count = 5
    """Rewards in a target before it bootstraps."""
    gamma: Fraction = 0.99
    """Discount factor."""
    lr: Positive = 1e-3
    """The learning rate."""
    adam_epsilon: Positive = 1e-5
    """Added to the denominator of the Adam family's step."""
    max_grad_norm: Positive | None = 10.0
    """Clip on the gradient norm."""
    batch_size: Count = 32
    """Sequences in each update."""
    updates_per_step: Positive = 1 / 64
    """Updates for each step that enters replay."""
    target_period: Count = 100
    """Updates between copies into the target network."""
    buffer_size: Count = 100_000
    """Steps that replay holds."""
    warmup_steps: Horizon = 2000
    """Steps in replay before learning starts."""
    epsilon: Fraction = 0.4
    """The first environment's chance of a random action."""
    epsilon_min: Fraction = 0.01
    """The last environment's. Those between are spaced logarithmically."""
    priority_exponent: Fraction = 0.9
    """Sequences are sampled in proportion to their priority to this power."""
    importance_exponent: Fraction = 0.6
    """How fully importance weights correct for that."""
    priority_max_weight: Fraction = 0.9
    """The share of a priority that is its sequence's largest error. The rest is the mean error."""
    previous_action_reward: bool = True
    """Give the network the one-hot previous action and the tanh of the previous reward."""
    transform: Code | None = None
    """`file.py:name` of a JAX function `(sequences, key) -> sequences`, applied to each sampled batch."""

    def check_run(self, config: Config, spec: EnvSpec) -> None:
        if self.period > self.trace:
            raise UsageError(
                f"algo.period={self.period} is over algo.trace={self.trace}, so some steps would never be trained."
            )
        iteration = config.num_envs * self.period
        before_learning = max(self.warmup_steps, config.num_envs * (self.burn_in + self.trace))
        needed = math.ceil(before_learning / iteration) * iteration
        if self.buffer_size < needed:
            raise UsageError(
                f"algo.buffer_size must hold the warm-up and a sequence from each environment. Raise it to {needed:,}."
            )

    def unused_keys(self, config: Config) -> dict[str, str]:
        return super().unused_keys(config) | {"critic": "r2d2 has no separate critic"}


@stored_as("online", "target", "statistics", "replay", "updates_owed")
class R2D2State(NamedTuple):
    online: ops.TrainState
    target: Tree
    statistics: dict[str, Moments]
    replay: Tree
    updates_owed: Array


class Learning(NamedTuple):
    """What each update changes."""

    online: ops.TrainState
    target: Tree
    priorities: Array


class R2D2(Algorithm):
    """Recurrent Q-learning from prioritised sequences, with stored carries and a burn-in (Kapturowski et al. 2019).

    Args:
        config: The run's settings.
        spec: The environment's description.

    Example:
        >>> sorted(shoal.make_algorithm(shoal.algorithms.R2D2, "gymnax/CartPole-v1").policy.initial_carry())
        ['cell', 'hidden', 'previous_action']
    """

    Settings = R2D2Settings
    defaults = {"steps": 500_000, "num_envs": 16, "net.hidden": [64], "net.core": "lstm", "net.post": [64]}
    actions = (Discrete,)
    deterministic = True
    replays = True
    settings: R2D2Settings
    policy: QPolicy

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        settings = self.settings
        self.policy = QPolicy(Architecture.of(config), spec, feedback=settings.previous_action_reward)
        self.rollout = Steps(settings.period)
        self.buffer = ops.SequenceBuffer(
            spec,
            jax.eval_shape(self.policy.initial_carry),
            settings.buffer_size,
            config.num_envs,
            settings.period,
            length=settings.burn_in + settings.trace,
            frames_once=config.conventions > 1,
        )

    def init_weights(self, key: Array) -> Weights:
        return self.policy.init(key)

    def init(self, weights: Weights, key: Array) -> R2D2State:
        online = self._optimiser().init(weights["actor"])
        return R2D2State(online, weights["actor"], ops.statistics_in(weights), self.buffer.init(), jnp.zeros(()))

    def policies(self, state: R2D2State) -> dict[str, Weights]:
        return {"policy": {"actor": state.online.params, **state.statistics}}

    def ask(self, state: R2D2State, clock: Clock) -> tuple[R2D2State, Behaviour]:
        place = jnp.linspace(0, 1, self.config.num_envs)
        epsilon = self.settings.epsilon ** (1 - place) * self.settings.epsilon_min**place
        return state, Behaviour(self.policies(state)["policy"], Control(epsilon=epsilon))

    def tell(
        self, state: R2D2State, behaviour: Behaviour, steps: Transition, clock: Clock
    ) -> tuple[R2D2State, Metrics]:
        settings, buffer = self.settings, self.buffer
        replay = buffer.add(state.replay, steps)
        statistics = ops.update_statistics(state.statistics, steps.before)
        stored = buffer.steps_in(replay)
        ready = (stored >= settings.warmup_steps) & (stored >= buffer.fewest_steps)
        due, owed = jnp.divmod(state.updates_owed + ready * settings.updates_per_step * steps.first.size, 1)

        def update(index: Array, learning: Learning) -> tuple[Learning, Metrics]:
            online, target, priorities = learning
            sample_key, transform_key = jax.random.split(jax.random.fold_in(clock.key, index))
            places, importance = buffer.sample(
                priorities, sample_key, settings.batch_size, settings.priority_exponent, settings.importance_exponent
            )
            batch = buffer.take(replay, places)
            if settings.transform:
                batch = ops.augmented(batch, load_code(settings.transform), transform_key)
            differentiate = ops.grad(self._loss, has_aux=True)
            noise = self.policy.network.draw_noise(jax.random.fold_in(sample_key, 1), batch.first.shape)
            gradient, (new_priorities, metrics) = differentiate(
                online.params, target, statistics, batch, importance, noise
            )
            online = self._optimiser().step(online, gradient)
            target = trees.select(online.steps % settings.target_period == 0, online.params, target)
            # A sequence may be drawn twice. Taking the larger priority does not depend on the order of writes.
            return Learning(online, target, priorities.at[places].set(0).at[places].max(new_priorities)), metrics

        learnt, metrics = ops.repeat_updates(update, due, Learning(state.online, state.target, replay.priorities))
        replay = buffer.with_priorities(replay, learnt.priorities)
        counts = {"updates": Latest(learnt.online.steps), "buffer_size": Latest(stored)}
        return R2D2State(learnt.online, learnt.target, statistics, replay, owed), {**metrics, **counts}

    def _loss(
        self,
        params: Tree,
        target: Tree,
        statistics: Weights,
        batch: ops.Sequences,
        importance: Array,
        noise: Tree = None,
    ) -> tuple[Array, tuple[Array, Metrics]]:
        """The loss, and beside it each sequence's new priority, eta max|error| + (1 - eta) mean|error|, and metrics."""
        error, q, hidden = self._td_errors(
            {"actor": params, **statistics}, {"actor": target, **statistics}, batch, noise
        )
        cost, alive = self.settings.activity_cost(hidden), batch.before.alive[self.settings.burn_in :]
        loss = jnp.mean(importance[:, None] * 0.5 * error**2)
        loss = loss if cost is None else loss + ops.masked_mean(importance[:, None] * cost, alive)
        size, eta = jnp.abs(error), self.settings.priority_max_weight
        priority = eta * size.max((0, 2)) + (1 - eta) * size.mean((0, 2)) + 1e-8
        return loss, (priority, {"loss": loss, "q_value": ops.signed_parabolic(q).mean(), "td_error": size.mean()})

    def _td_errors(
        self, online: Weights, target: Weights, batch: ops.Sequences, noise: Tree = None
    ) -> tuple[Float[Array, "time sequence agent"], Array, Array]:
        """h(n-step return of h^-1(Q'(s', argmax Q))) - Q(s, a) over the trace, then Q(s, a), and the activity."""
        settings, trace = self.settings, batch.during(slice(self.settings.burn_in, None))
        (q, carries, hidden), (target_q, target_carries, _) = (
            self._unroll(each, batch, noise) for each in (online, target)
        )
        fixed_online, fixed_q, carries = jax.lax.stop_gradient((online, q, carries))

        def value_after(index: tuple[Array, Array]) -> Array:
            after, action = trees.take((trace.after, trace.action), index)
            next_q = self.policy.q_values_after(fixed_online, trees.take(carries, index), action, after)
            next_target_q = self.policy.q_values_after(target, trees.take(target_carries, index), action, after)
            return ops.double_q(next_q, next_target_q, after.action_mask)

        # A resumed Python environment starts an episode without having ended the last. That is a truncation too.
        terminated = trace.after.terminated
        truncated = (trace.after.truncated | jnp.roll(trace.first, -1, 0)) & ~terminated
        next_value = ops.next_values(ops.double_q(fixed_q, target_q, trace.before.action_mask), truncated, value_after)
        returns = ops.n_step_returns(
            trace.after.reward, ops.signed_parabolic(next_value), terminated, truncated, settings.gamma, settings.n_step
        )
        taken = ops.chosen_values(q, trace.action)
        return ops.signed_hyperbolic(returns) - taken, taken, hidden

    def _unroll(
        self, weights: Weights, batch: ops.Sequences, noise: Tree = None
    ) -> tuple[Float[Array, "time sequence agent choice"], Carry, Array]:
        """Q-values, carries and activity over the trace. No gradient flows through the burn-in."""
        carry, burn_in = batch.carry, self.settings.burn_in
        inputs = batch.before, batch.first, self.policy.contexts(carry, batch.first, batch.before, batch.action), noise
        if burn_in:
            before, first, context, noise = trees.take(inputs, slice(burn_in))
            warmed = self.policy.forward(jax.lax.stop_gradient(weights), before, carry, first, context, noise)
            carry = trees.take(warmed.carry, -1)
        before, first, context, noise = trees.take(inputs, slice(burn_in, None))
        output = self.policy.forward(weights, before, carry, first, context, noise)
        return self.policy.q_values(output.heads, before.action_mask), output.carry, output.hidden

    def _optimiser(self) -> ops.Optimiser:
        settings, separate = self.settings, self.policy.network.separate
        return ops.Optimiser(
            settings.lr,
            settings.optimiser,
            settings.max_grad_norm,
            settings.adam_epsilon,
            settings.weight_decay,
            separate,
        )
