"""Recurrent replay distributed DQN (Kapturowski et al. 2019). A team's agents learn independently."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from shoal.contracts.algorithm import Algorithm
from shoal.contracts.spaces import Discrete
from shoal.contracts.types import (
    Behaviour,
    Carry,
    Clock,
    Control,
    EnvSpec,
    Latest,
    Metrics,
    Moments,
    Steps,
    TimeStep,
    Transition,
    Tree,
    Weights,
)
from shoal.networks.policies import QPolicy
from shoal.ops import frames, normalisation, priorities, returns, trees
from shoal.ops.distributions import masked
from shoal.ops.frames import Frames
from shoal.ops.optimiser import Learner, repeat
from shoal.ops.priorities import SequenceReplay
from shoal.settings.sections import AlgoSettings, Config, Count, Fraction, Horizon, Positive, Whole
from shoal.support import imports
from shoal.support.errors import UsageError, describe


class R2D2Settings(AlgoSettings):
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
    """Adam's learning rate."""
    adam_epsilon: Positive = 1e-5
    """Added to the denominator of Adam's step."""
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
    transform: str | None = None
    """`file.py:name` of a JAX function `(sequences, key) -> sequences`, applied to each sampled batch."""


class Sequences(NamedTuple):
    """A replayed batch. `carry` has axes `sequence agent`, and everything else `time sequence`, then `agent`."""

    carry: Carry
    first: Array
    before: TimeStep
    action: Array
    after: TimeStep


class R2D2State(NamedTuple):
    online: Learner
    target: Tree
    statistics: dict[str, Moments]
    replay: SequenceReplay
    updates_owed: Array


class R2D2(Algorithm):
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
        self.policy = QPolicy(config, spec, settings.previous_action_reward)
        self.rollout = Steps(settings.period)
        self._span = -(-(settings.burn_in + settings.trace) // settings.period)
        self._block_steps = config.num_envs * settings.period

    def init_weights(self, key: Array) -> Weights:
        return self.policy.init(key)

    def init(self, weights: Weights, key: Array) -> R2D2State:
        replay = self._empty_replay()
        if self.settings.transform:  # A faulty one is refused before any training.
            self.sequences(replay, jnp.zeros(self.settings.batch_size, jnp.int32), key)
        return R2D2State(
            Learner.of(weights["actor"]), weights["actor"], normalisation.statistics_in(weights), replay, jnp.zeros(())
        )

    def _empty_replay(self) -> SequenceReplay:
        settings, envs, agents, flag = self.settings, self.config.num_envs, self.spec.num_agents, jnp.zeros((), bool)
        observation = trees.zeros(self.spec.observation, (agents,))
        seen = TimeStep(
            observation, jnp.zeros(agents), flag, flag, jnp.zeros(agents, bool), jnp.asarray(self.spec.full_mask)
        )
        images = None
        if self.config.conventions > 1 and frames.has_images(self.spec.observation):
            fewest = 2 * self._span * self._block_steps
            images = Frames.empty(seen, envs, settings.buffer_size, self.spec.time_limit, fewest)
            seen = frames.numbered(seen, trees.zeros(frames.NUMBER))
        step = Transition(seen, flag, self.policy.initial_carry(), jnp.zeros(agents, jnp.int32), {}, seen)
        block = trees.take(self._blocks(trees.repeat(trees.repeat(step, 1), settings.period)), 0)
        return SequenceReplay.empty(block, settings.buffer_size // self._block_steps, envs)._replace(frames=images)

    def _store(self, replay: SequenceReplay, steps: Transition) -> SequenceReplay:
        if replay.frames is None:
            return replay.add(self._blocks(steps), self._span)
        images, steps = replay.frames.add(steps)
        replay = replay._replace(frames=images).add(self._blocks(steps), self._span)
        blocks, priority = replay.ring.rows
        return replay.reprioritised(slice(None), priority * images.holds(blocks.before.observation[:, 0]))

    def policies(self, state: R2D2State) -> dict[str, Weights]:
        return {"policy": {"actor": state.online.params, **state.statistics}}

    def ask(self, state: R2D2State, clock: Clock) -> tuple[R2D2State, Behaviour]:
        place = jnp.linspace(0, 1, self.config.num_envs)
        epsilon = self.settings.epsilon ** (1 - place) * self.settings.epsilon_min**place
        return state, Behaviour(self.policies(state)["policy"], Control(epsilon=epsilon))

    def tell(
        self, state: R2D2State, behaviour: Behaviour, steps: Transition, clock: Clock
    ) -> tuple[R2D2State, Metrics]:
        settings = self.settings
        replay = self._store(state.replay, steps.without_global_state())
        statistics = normalisation.observe(state.statistics, steps.before)
        stored = replay.ring.size * settings.period
        ready = (stored >= settings.warmup_steps) & (stored >= self._span * self._block_steps)
        due, owed = jnp.divmod(state.updates_owed + ready * settings.updates_per_step * self._block_steps, 1)

        def update(index: Array, loop: tuple[Learner, Tree, Array]) -> tuple[tuple[Learner, Tree, Array], Metrics]:
            online, target, priority = loop
            sample_key, transform_key = jax.random.split(jax.random.fold_in(clock.key, index))
            exponents = settings.priority_exponent, settings.importance_exponent
            places, importance = priorities.sample(priority, sample_key, settings.batch_size, *exponents)
            batch = self.sequences(replay, places, transform_key)
            gradient, (new, metrics) = jax.grad(self.loss, has_aux=True)(
                online.params, target, statistics, batch, importance
            )
            online = online.step(
                gradient, settings.lr, settings.max_grad_norm, settings.adam_epsilon, self.policy.network.separate
            )
            target = trees.select(online.adam.count % settings.target_period == 0, online.params, target)
            # A sequence may be drawn twice. Taking the larger priority does not depend on the order of writes.
            return (online, target, priority.at[places].set(0).at[places].max(new)), metrics

        (online, target, priority), metrics = repeat(update, due, (state.online, state.target, replay.priorities))
        replay = replay.reprioritised(slice(None), priority)
        counts = {"updates": Latest(online.adam.count), "buffer_size": Latest(stored)}
        return R2D2State(online, target, statistics, replay, owed), {**metrics, **counts}

    def _blocks(self, steps: Transition) -> Sequences:
        """One iteration's steps as a row for each environment, with the carry from before the first."""
        before, after = (timestep._replace(info=None) for timestep in (steps.before, steps.after))
        timed = (
            steps.first,
            before._replace(terminated=None, truncated=None),
            steps.action,
            after._replace(alive=None),
        )
        return Sequences(trees.take(steps.carry, 0), *jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), timed))

    def sequences(self, replay: SequenceReplay, places: Array, key: Array) -> Sequences:
        blocks = replay.take(places, self._span, self.config.num_envs)
        length = self.settings.burn_in + self.settings.trace
        timed = jax.tree.map(
            lambda leaf: leaf.reshape(len(leaf), -1, *leaf.shape[3:]).swapaxes(0, 1)[:length], blocks[1:]
        )
        batch = Sequences(trees.take(blocks.carry, (slice(None), 0)), *timed)
        if replay.frames:
            batch = batch._replace(before=replay.frames.fetch(batch.before), after=replay.frames.fetch(batch.after))
        if not self.settings.transform:
            return batch
        transform = imports.load(self.settings.transform)
        try:
            return jax.tree.map(_same_form, batch, transform(batch, key))
        except Exception as error:
            raise UsageError(
                f"algo.transform must return sequences like those it is given, but: {describe(error)}"
            ) from error

    def unroll(self, weights: Weights, batch: Sequences) -> tuple[Float[Array, "time sequence agent choice"], Carry]:
        """Q-values over the trace, and the carry after each of its steps. No gradient flows through the burn-in."""
        carry, burn_in = batch.carry, self.settings.burn_in
        context = self.policy.contexts(carry, batch.first, batch.before, batch.action)
        inputs = (batch.before, batch.first, context)
        if burn_in:
            before, first, context = trees.take(inputs, slice(burn_in))
            carry = trees.take(
                self.policy.forward(jax.lax.stop_gradient(weights), before, carry, first, context).carry, -1
            )
        before, first, context = trees.take(inputs, slice(burn_in, None))
        output = self.policy.forward(weights, before, carry, first, context)
        return self.policy.q_values(output.heads, before.action_mask), output.carry

    def errors(
        self, online: Weights, target: Weights, batch: Sequences
    ) -> tuple[Float[Array, "time sequence agent"], Array]:
        """The n-step double-Q errors over the trace, in rescaled units, and the Q-values of the actions taken."""
        (q, carries), (target_q, target_carries) = self.unroll(online, batch), self.unroll(target, batch)
        _, first, before, action, after = trees.take(batch._replace(carry={}), slice(self.settings.burn_in, None))
        fixed_online, fixed_q, carries = jax.lax.stop_gradient((online, q, carries))

        def value_after(index: tuple[Array, Array]) -> Array:
            timestep, taken = trees.take((after, action), index)

            def q_after(weights: Weights, carries: Carry) -> Array:
                carry = self.policy.remember(trees.take(carries, index), taken)
                inputs = trees.take((timestep, jnp.zeros(len(taken), bool), self.policy.context(carry, timestep)), None)
                return self.policy.q_values(
                    self.policy.forward(weights, inputs[0], carry, *inputs[1:]).heads, timestep.action_mask
                )[0]

            return double_q(q_after(fixed_online, carries), q_after(target, target_carries), timestep.action_mask)

        # A resumed Python environment starts an episode without having ended the last. That is a truncation too.
        cut = (after.truncated | jnp.roll(first, -1, 0)) & ~after.terminated
        next_value = returns.successors(double_q(fixed_q, target_q, before.action_mask), cut, value_after)
        goal = returns.n_step(
            after.reward, returns.expand(next_value), after.terminated, cut, self.settings.gamma, self.settings.n_step
        )
        taken = _chosen(q, action)
        return returns.compress(goal) - taken, taken

    def loss(
        self, params: Tree, target: Tree, statistics: Weights, batch: Sequences, importance: Array
    ) -> tuple[Array, Any]:
        """The loss, and beside it each sequence's new priority and the metrics."""
        error, q = self.errors({"actor": params, **statistics}, {"actor": target, **statistics}, batch)
        loss = jnp.mean(importance[:, None] * 0.5 * error**2)
        size, share = jnp.abs(error), self.settings.priority_max_weight
        priority = share * size.max((0, 2)) + (1 - share) * size.mean((0, 2)) + 1e-8
        return loss, (priority, {"loss": loss, "q_value": returns.expand(q).mean(), "td_error": size.mean()})

    def check(self) -> None:
        settings = self.settings
        if settings.period > settings.trace:
            raise UsageError(
                f"algo.period={settings.period} is over algo.trace={settings.trace}, "
                "so some steps would never be trained."
            )
        needed = max(self._span, -(-settings.warmup_steps // self._block_steps)) * self._block_steps
        if settings.buffer_size < needed:
            raise UsageError(
                f"algo.buffer_size must hold the warm-up and a sequence from each environment. Raise it to {needed:,}."
            )

    def unused(self) -> dict[str, str]:
        return {"critic": "r2d2 has no separate critic"}


def _same_form(old: Array, new: Array) -> Array:
    if new.shape != old.shape:
        raise ValueError(f"an array of shape {old.shape} became {new.shape}")
    return new.astype(old.dtype)


def _chosen(q: Float[Array, "... choice"], action: Array) -> Float[Array, "..."]:
    return jnp.where(action[..., None] == jnp.arange(q.shape[-1]), q, 0).sum(-1)


def double_q(online: Array, target: Array, mask: Array) -> Array:
    """The target network's value of the legal action that the online network prefers (van Hasselt et al. 2016)."""
    return _chosen(target, masked(online, mask).argmax(-1))
