"""`load`: a trained policy, rebuilt from a run folder without its environment."""

from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from shoal.api import requests
from shoal.api.trust import require_trust
from shoal.contracts import spaces
from shoal.contracts.algorithm import Algorithm
from shoal.contracts.types import Carry, Control, TimeStep, Tree, Weights
from shoal.settings import syntax
from shoal.storage import checkpoints, selection
from shoal.storage.run import RunFolder
from shoal.support.errors import UsageError
from shoal.training import compiling, contract, keys


class LoadedPolicy:
    """What `load` returns.

    Attributes:
        params: Its weights.
        step: When they were saved.
        name: Which of the run's policies it is.
        spec: The description of the environment that it was trained on.

    Example:
        >>> policy = shoal.load(run)
        >>> action, carry, extras = policy.act(np.zeros(3), policy.initial_carry())
        >>> action.shape
        (1,)
    """

    def __init__(self, algorithm: Algorithm, params: Weights, step: int, name: str) -> None:
        self._algorithm = algorithm
        self.params, self.step, self.name, self.spec = params, step, name, algorithm.spec

    def initial_carry(self) -> Carry:
        """What it remembers when an episode starts."""
        return self._algorithm.policy.initial_carry()

    def act(
        self, observation: Any, carry: Carry, key: Array | None = None, mask: Any = None, reward: Any = 0.0
    ) -> tuple[Any, Carry, dict[str, Array]]:
        """The action for a raw observation, in the environment's own layout and units. It is greedy without a `key`.

        An observation with shoal's agent axis, such as a row of a recording, gets an action with that axis.
        `reward` is the one that came with the observation, which only R2D2 reads.
        """
        layout = self.spec.layout
        if layout is None or (layout.kind != "stacked" and self._is_team(observation)):
            return self._compiled(self.params, spaces.plain(observation), carry, key, mask, reward)
        try:
            mask = layout.pack_mask(layout.mask_in(observation) if mask is None else mask, jnp)
            observation = layout.pack_observation(observation, jnp)
        except (ValueError, KeyError, AttributeError, TypeError) as error:
            raise UsageError(f"The observation or mask does not fit this policy: {error}") from error
        if isinstance(reward, dict):
            reward = np.array([reward.get(agent, 0.0) for agent in layout.agents], np.float32)
        action, carry, extras = self._compiled(self.params, observation, carry, key, mask, reward)
        concrete = not isinstance(action, jax.core.Tracer)
        return layout.unpack_action(np.asarray(action) if concrete else action), carry, extras

    def apply(
        self,
        params: Weights,
        observation: Tree,
        carry: Carry,
        key: Array | None = None,
        mask: Any = None,
        reward: Any = 0.0,
    ) -> tuple[Array, Carry, dict[str, Array]]:
        """One step as a pure, differentiable function. Every array has shoal's agent axis."""
        if not self._is_team(observation):
            wanted = jax.tree.map(lambda spec: [self.spec.num_agents, *spec.shape], self.spec.observation)
            raise UsageError(f"This policy takes observations of shape {wanted}, with the agent axis first.")
        agents = self.spec.num_agents
        timestep = TimeStep(
            jax.tree.map(jnp.asarray, observation),
            jnp.broadcast_to(jnp.asarray(reward, jnp.float32), agents),
            alive=jnp.ones(agents, bool),
            action_mask=jnp.asarray(self.spec.full_mask if mask is None else mask, bool).reshape(
                self.spec.full_mask.shape
            ),
        )
        control = Control(noise=None if key is None or self._algorithm.deterministic else 1.0)
        key = keys.base_keys(0)[0] if key is None else key
        with compiling.numerics(self._algorithm.config):
            carry, action, extras = self._algorithm.policy.act(params, carry, timestep, key, control)
        return action, carry, extras

    @cached_property
    def _compiled(self) -> Any:
        return jax.jit(self.apply)

    def _is_team(self, observation: Any) -> bool:
        try:
            fits = spaces.map_leaves(
                lambda spec, leaf: getattr(leaf, "shape", None) == (self.spec.num_agents, *spec.shape),
                self.spec.observation,
                observation,
            )
        except (ValueError, KeyError, AttributeError, TypeError):
            return False
        return all(jax.tree.leaves(fits))


def load(
    run: str | Path, checkpoint: str | int = "last", policy: str | None = None, *, trust: bool = False
) -> LoadedPolicy:
    """A trained policy, without its environment.

    Args:
        run: Its folder.
        checkpoint: `last`, `best` or a step.
        policy: Which of the run's policies, if it has several. By default, the one that earned the logged score.
        trust: Import the code that the run folder names.

    Returns:
        The policy.

    Example:
        >>> sorted(shoal.load(run, "best").initial_carry())
        ['cell', 'hidden']
    """
    folder = RunFolder(run)
    folder.check_single()
    settings = folder.settings()
    require_trust(syntax.without(settings, "environment", "algo"), folder.path, trust)
    folder.point_out_changed_code()
    request = requests.request(settings, tune=False)
    algorithm = contract.build(request.kind, request.config, folder.spec())
    step, name, arrays = selection.read_policy(folder.path, checkpoint, policy)
    shapes = jax.eval_shape(algorithm.init_weights, keys.base_keys(0)[0])
    return LoadedPolicy(algorithm, checkpoints.fill(shapes, arrays, str(folder.path)), step, name)
