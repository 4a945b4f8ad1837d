"""Proximal policy optimisation (Schulman et al. 2017), for one agent or a team.

With independent critics it is IPPO (de Witt et al. 2020), and with a centralised one MAPPO (Yu et al. 2022).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from shoal.contracts.algorithm import Algorithm
from shoal.contracts.spaces import ArraySpec
from shoal.contracts.types import (
    Behaviour,
    Carry,
    Clock,
    Control,
    EnvSpec,
    Metrics,
    Moments,
    PerEnv,
    Steps,
    TimeStep,
    Transition,
    Tree,
    Weights,
)
from shoal.networks.critics import Critic
from shoal.networks.policies import StochasticPolicy
from shoal.ops import normalisation, parallel, returns, trees
from shoal.ops.optimiser import Learner
from shoal.settings.sections import AlgoSettings, Config, Count, Fraction, Horizon, NonNegative, Positive
from shoal.support.console import say
from shoal.support.errors import UsageError


class PPOSettings(AlgoSettings):
    centralised: bool = False
    """The critic sees the global state (MAPPO) rather than each agent's observation (IPPO)."""
    rollout_length: Count = 32
    """Steps in each environment between updates."""
    chunk_length: Count | None = None
    """Train recurrent networks on consecutive pieces of this many steps. Default: the whole rollout."""
    epochs: Count = 4
    """Passes over each rollout."""
    minibatches: Count = 4
    """Gradient steps in each pass."""
    lr: Positive = 2e-3
    """The actor's learning rate."""
    critic_lr: Positive | None = None
    """The critic's learning rate. Default: `algo.lr`."""
    lr_decay: bool = False
    """Lower both rates linearly to zero over `algo.decay_steps`."""
    decay_steps: Horizon = 0
    """The length of that decay. 0 stands for the run's first budget."""
    adam_epsilon: Positive = 1e-5
    """Added to the denominator of Adam's step."""
    max_grad_norm: Positive | None = 0.5
    """Clip on the gradient norm of each network."""
    gamma: Fraction = 0.99
    """Discount factor."""
    gae_lambda: Fraction = 0.95
    """Decay of the advantage estimate's trace."""
    clip: Positive = 0.2
    """How far the probability ratio may move from 1."""
    value_clip: Positive | None = 0.2
    """How far the value may move in one iteration; `null` for no limit."""
    value_weight: NonNegative = 0.5
    """Weight of the value loss."""
    entropy: NonNegative = 0.01
    """Weight of the entropy bonus."""
    normalise_advantages: bool = True
    """Standardise advantages within each minibatch."""
    scale_returns: bool = True
    """Divide rewards by the running deviation of the discounted return."""


class PPOState(NamedTuple):
    actor: Learner
    critic: Learner
    statistics: dict[str, Moments]
    critic_carry: PerEnv
    discounted_return: PerEnv
    return_moments: Moments


class Batch(NamedTuple):
    """Sequences, with axes `time sequence agent`."""

    timestep: TimeStep
    first: Array
    sample: Array
    log_prob: Array
    value: Array
    advantage: Array
    target: Array


def clipped_surrogate(ratio: Array, advantage: Array, clip: float) -> Array:
    """-min(r A, clip(r, 1 - e, 1 + e) A): equation 7 of Schulman et al. 2017, as a loss."""
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def clipped_value_loss(value: Array, old_value: Array, target: Array, clip: float | None) -> Array:
    """max((V - R)^2, (V_old + clip(V - V_old, -e, e) - R)^2) / 2."""
    limited = value if clip is None else old_value + jnp.clip(value - old_value, -clip, clip)
    return 0.5 * jnp.maximum((value - target) ** 2, (limited - target) ** 2)


def cut(rollout: Tree, length: int) -> Tree:
    """From axes `time env` to `time sequence`, each sequence being `length` consecutive steps of one environment."""

    def pieces(leaf: Array) -> Array:
        return leaf.reshape(-1, length, *leaf.shape[1:]).swapaxes(0, 1).reshape(length, -1, *leaf.shape[2:])

    return jax.tree.map(pieces, rollout)


def _columns(batch: Batch, sequences: Array) -> Batch:
    return trees.take(batch, (slice(None), sequences))


def advantage_moments(batch: Batch) -> Moments:
    """Over the living agents on every device."""
    return normalisation.absorb(normalisation.empty(ArraySpec(())), batch.advantage, batch.timestep.alive, split=True)


class PPO(Algorithm):
    Settings = PPOSettings
    defaults = {"num_envs": 64, "eval.greedy": False}
    data_parallel = True
    settings: PPOSettings
    policy: StochasticPolicy

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self.policy = StochasticPolicy(config, spec)
        self.critic = Critic(config, spec, self.settings.centralised)
        self.rollout = Steps(self.settings.rollout_length)
        self._recurrent = config.net.core != "none" or config.critic.core != "none"
        self._length = (self.settings.chunk_length or self.settings.rollout_length) if self._recurrent else 1
        self._sequences = config.num_envs * self.settings.rollout_length // self._length

    def init_weights(self, key: Array) -> Weights:
        actor_key, critic_key = jax.random.split(key)
        return (
            self.policy.init(actor_key)
            | {"critic": self.critic.network.init(critic_key)}
            | self.critic.init_statistics()
        )

    def init(self, weights: Weights, key: Array) -> PPOState:
        return PPOState(
            Learner.of(weights["actor"]),
            Learner.of(weights["critic"]),
            normalisation.statistics_in(weights),
            PerEnv(trees.repeat(self.critic.network.initial_carry(), self.config.num_envs)),
            PerEnv(jnp.zeros((self.config.num_envs, self.spec.num_agents))),
            normalisation.empty(ArraySpec(())),
        )

    def policies(self, state: PPOState) -> dict[str, Weights]:
        return {"policy": {"actor": state.actor.params, "critic": state.critic.params, **state.statistics}}

    def ask(self, state: PPOState, clock: Clock) -> tuple[PPOState, Behaviour]:
        return state, Behaviour({"actor": state.actor.params, **state.statistics}, Control(noise=1.0))

    def tell(
        self, state: PPOState, behaviour: Behaviour, rollout: Transition, clock: Clock
    ) -> tuple[PPOState, Metrics]:
        state, batch, carries = self.prepare(state, rollout)

        def learn(state: PPOState, minibatch: tuple[Array, Moments]) -> tuple[PPOState, Metrics]:
            chosen, spread = minibatch
            gradient, metrics = self.gradient(state, _columns(batch, chosen), trees.take(carries, chosen), spread)
            return self._descend(state, gradient, clock), metrics

        # Measured for all minibatches at once, so that devices wait for each other only once in a gradient step.
        order = self._minibatches(clock.key)
        spreads = jax.vmap(lambda chosen: advantage_moments(_columns(batch, chosen)))(order)
        state, metrics = jax.lax.scan(learn, state, (order, spreads))
        # Statistics change last, so that the update sees observations exactly as the actor did.
        state = state._replace(statistics=normalisation.observe(state.statistics, rollout.before, split=True))
        return state, jax.tree.map(jnp.mean, metrics) | {"explained_variance": _explained_variance(batch)}

    def prepare(self, state: PPOState, rollout: Transition) -> tuple[PPOState, Batch, dict[str, Carry]]:
        """Values and advantages for a rollout, cut into sequences, with the carries from before each sequence."""
        settings, before, after = self.settings, rollout.before, rollout.after
        view = self.critic.view(state.statistics, before)
        value, carries = self.critic.value(state.critic.params, view, state.critic_carry.value, rollout.first)

        def value_after(index: tuple[Array, Array]) -> Array:
            view = self.critic.view(state.statistics, trees.take(trees.take(after, index), None))
            same_episode = jnp.zeros((1, len(index[0])), bool)
            return self.critic.value(state.critic.params, view, trees.take(carries, index), same_episode)[0][0]

        next_value = returns.successors(value, after.truncated, value_after)
        state, reward = self._scale(state, after) if settings.scale_returns else (state, after.reward)
        advantage = returns.advantages(
            reward, value, next_value, after.terminated, after.done, settings.gamma, settings.gae_lambda
        )
        extras = rollout.extras
        batch = Batch(before, rollout.first, extras["sample"], extras["log_prob"], value, advantage, value + advantage)
        earlier = jax.tree.map(
            lambda start, rest: jnp.concatenate([start[None], rest[:-1]]), state.critic_carry.value, carries
        )
        starts = trees.merge_axes(
            trees.take({"actor": rollout.carry, "critic": earlier}, slice(None, None, self._length)), 2
        )
        return state._replace(critic_carry=PerEnv(trees.take(carries, -1))), cut(batch, self._length), starts

    def gradient(
        self, state: PPOState, batch: Batch, carries: dict[str, Carry], spread: Moments
    ) -> tuple[Tree, Metrics]:
        """The gradient of the loss on one minibatch, which is split over the devices. `spread` is of its advantages."""
        if self.settings.normalise_advantages:
            batch = batch._replace(advantage=(batch.advantage - spread.mean) / (jnp.sqrt(spread.variance) + 1e-8))
        params = {"actor": state.actor.params, "critic": state.critic.params}
        share = batch.timestep.alive / jnp.maximum(spread.count, 1)
        return parallel.total(jax.grad(self._loss, has_aux=True)(params, state.statistics, batch, carries, share))

    def policy_loss(self, ratio: Float[Array, "time sequence agent"], advantage: Array) -> Array:
        """The loss of each action, given its probability now over its probability when it was taken."""
        return clipped_surrogate(ratio, advantage, self.settings.clip)

    def _loss(
        self, params: Tree, statistics: Weights, batch: Batch, carries: dict[str, Carry], share: Array
    ) -> tuple[Array, Metrics]:
        """This device's part of the loss. `share` sums to one over the living agents on all devices."""
        settings = self.settings
        heads = self.policy.forward(params | statistics, batch.timestep, carries["actor"], batch.first).heads
        distribution = self.policy.distribution(heads, batch.timestep.action_mask)
        log_ratio = jnp.where(batch.timestep.alive, distribution.log_prob(batch.sample) - batch.log_prob, 0)
        ratio = jnp.exp(log_ratio)
        terms = {
            "policy_loss": self.policy_loss(ratio, batch.advantage),
            "entropy": distribution.entropy(),
            "approx_kl": ratio - 1 - log_ratio,
            "clip_fraction": jnp.abs(ratio - 1) > settings.clip,
        }
        metrics = {name: (share * term).sum() for name, term in terms.items()}
        # The critic learns for dead agents too: their value is how the team's later reward reaches their last actions.
        view = self.critic.view(statistics, batch.timestep)
        value, _ = self.critic.value(params["critic"], view, carries["critic"], batch.first)
        value_loss = clipped_value_loss(value, batch.value, batch.target, settings.value_clip).mean()
        metrics["value_loss"] = value_loss / parallel.device_count()
        loss = (
            metrics["policy_loss"]
            - settings.entropy * metrics["entropy"]
            + settings.value_weight * metrics["value_loss"]
        )
        return loss, metrics

    def _descend(self, state: PPOState, gradient: Tree, clock: Clock) -> PPOState:
        settings = self.settings
        left = jnp.maximum(0, 1 - clock.step / settings.decay_steps) if settings.lr_decay else 1.0
        critic_lr = settings.lr if settings.critic_lr is None else settings.critic_lr
        limits = settings.max_grad_norm, settings.adam_epsilon
        return state._replace(
            actor=state.actor.step(gradient["actor"], settings.lr * left, *limits, self.policy.network.separate),
            critic=state.critic.step(gradient["critic"], critic_lr * left, *limits, self.critic.network.separate),
        )

    def _minibatches(self, key: Array) -> Array:
        """For each gradient step, which of this device's sequences it uses."""
        epochs, sequences = self.settings.epochs, self._sequences // parallel.device_count()
        noise = jax.random.bits(jax.random.fold_in(key, parallel.device_index()), (epochs, sequences))
        # Each index rides in the low bits of its random number, which sorts five times as fast as `argsort`.
        low = jnp.uint32(2 ** (sequences - 1).bit_length() - 1)
        order = jnp.sort(noise & ~low | jnp.arange(sequences, dtype=jnp.uint32), stable=False) & low
        return order.reshape(epochs * self.settings.minibatches, -1)

    def _scale(self, state: PPOState, after: TimeStep) -> tuple[PPOState, Array]:
        def discount(earlier: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            reward, done = step
            running = self.settings.gamma * earlier + reward
            return jnp.where(done[:, None], 0, running), running

        last, running = jax.lax.scan(discount, state.discounted_return.value, (after.reward, after.done))
        moments = normalisation.absorb(state.return_moments, running, jnp.ones(running.shape, bool), split=True)
        negligible = normalisation.negligible(moments.mean, moments.variance, self.config.conventions > 1)
        deviation = jnp.where(moments.variance > negligible, jnp.sqrt(moments.variance), 1)
        return state._replace(discounted_return=PerEnv(last), return_moments=moments), after.reward / deviation

    def value(self, weights: Weights, episode: Transition) -> Array:
        carry = trees.repeat(self.critic.network.initial_carry(), episode.first.shape[1])
        return self.critic.value(weights["critic"], self.critic.view(weights, episode.before), carry, episode.first)[0]

    def check(self) -> None:
        settings, devices = self.settings, self.config.devices or 1
        if settings.lr_decay and settings.decay_steps < self.config.steps:
            say(f"The learning rate reaches zero at step {settings.decay_steps:,}, before the budget ends.")
        if settings.rollout_length % self._length:
            raise UsageError(
                f"algo.chunk_length={self._length} must divide algo.rollout_length={settings.rollout_length}."
            )
        if self._sequences % (settings.minibatches * devices):
            raise UsageError(
                f"A rollout gives {self._sequences} {'sequences' if self._recurrent else 'steps'}, which do not divide "
                f"into algo.minibatches={settings.minibatches} on {devices} device(s). "
                "Change num_envs, algo.minibatches or devices."
            )

    def derived(self) -> dict[str, int]:
        return {"algo.decay_steps": self.settings.decay_steps or self.config.steps}

    def unused(self) -> dict[str, str]:
        reasons = {} if self._recurrent else {"algo.chunk_length": "no network is recurrent"}
        return reasons | ({} if self.settings.lr_decay else {"algo.decay_steps": "algo.lr_decay is off"})

    def useful_devices(self, available: int) -> int:
        per_minibatch = self._sequences // self.settings.minibatches
        rows = per_minibatch * self._length * self.spec.num_agents
        fitting = (n for n in range(1, available + 1) if per_minibatch % n == 0 and self.config.num_envs % n == 0)
        return max(n for n in fitting if n == 1 or rows // n >= 128)


def _explained_variance(batch: Batch) -> Array:
    nothing, everything = normalisation.empty((ArraySpec(()),) * 2), jnp.ones(batch.value.shape, bool)
    error, target = normalisation.absorb(nothing, (batch.advantage, batch.target), everything, split=True).variance
    return jnp.where(target > 0, 1 - error / target, 0)
