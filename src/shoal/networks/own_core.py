"""A user's Flax `RNNCellBase` as a core.

Its output is `hidden` in the carry. The other arrays of its own carry are `core`, or `core.NAME` if they are nested.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from shoal.contracts.types import Carry
from shoal.networks.cores import CORES
from shoal.networks.layers import own_class
from shoal.ops import trees
from shoal.support.errors import UsageError, describe

_PROBE_ROWS = 2


class _Form(NamedTuple):
    structure: Any
    names: list[str]
    """A name for each leaf of the cell's carry. One that is its output is `hidden`, so that the two cannot part."""
    units: int


class OwnCore(nn.Module):
    given: str | type
    size: int
    inputs: int

    @nn.compact
    def __call__(
        self,
        carry: Carry,
        inputs: Float[Array, "time*row feature"],
        first: Bool[Array, "time row"],
        acting: Bool[Array, "time row"] | None = None,
    ) -> Carry:
        """The carry after each step. A step that is `first` starts from the initial one. Only `acting` rows move."""
        form, initial = _form(self._kind(), self.size, self.inputs), self.initial_carry(first.shape[1])

        def step(cell: nn.Module, carry: Carry, row: tuple[Array, Array, Any]) -> tuple[Carry, Carry]:
            inputs, first, acting = row
            before = trees.select(first, initial, carry)
            own, output = cell(jax.tree.unflatten(form.structure, [before[name] for name in form.names]), inputs)
            carry = dict(zip(form.names, jax.tree.leaves(own), strict=True)) | {"hidden": output}
            carry = carry if acting is None else trees.select(acting, carry, before)
            return carry, carry

        cell, rows = self._kind()(features=self.size, name="cell"), (inputs.reshape(*first.shape, -1), first, acting)
        if len(first) == 1:  # Outside a loop, its layers can be recorded.
            return trees.take(step(cell, carry, trees.take(rows, 0))[0], None)
        return nn.scan(step, variable_broadcast="params", split_rngs={"params": False})(cell, carry, rows)[1]

    @nn.nowrap
    def initial_carry(self, rows: int) -> Carry:
        form = _form(self._kind(), self.size, self.inputs)
        cell = self._kind()(features=self.size, parent=None)
        own = trees.take(cell.initialize_carry(jax.random.PRNGKey(0), (1, self.inputs)), 0)
        carry = {"hidden": jnp.zeros(form.units)} | dict(zip(form.names, jax.tree.leaves(own), strict=True))
        return trees.repeat(carry, rows)

    @nn.nowrap
    def _kind(self) -> Any:
        return own_class("core", self.given, ["none", *CORES])


@functools.cache
def _form(kind: Any, size: int, inputs: int) -> _Form:
    """The form of a cell's carry, found by tracing one step, which also holds the cell to its contract."""
    found = []

    def trace() -> None:
        key, cell = jax.random.PRNGKey(0), kind(features=size, parent=None)
        start = cell.initialize_carry(key, (_PROBE_ROWS, inputs))
        (carry, output), variables = cell.init_with_output(key, start, jnp.zeros((_PROBE_ROWS, inputs)))
        if variables.keys() - {"params"}:
            raise ValueError(f"it keeps variables in {sorted(variables.keys() - {'params'})}")
        cell.apply(variables, start, jnp.zeros((_PROBE_ROWS, inputs)))  # Which has no random keys.
        before, after = (jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree) for tree in (start, carry))
        if before != after or any(leaf.shape[:1] != (_PROBE_ROWS,) for leaf in jax.tree.leaves(carry)):
            raise ValueError(f"for {_PROBE_ROWS} rows its carry starts as {before}, and then is {after}")
        if output.ndim != 2 or len(output) != _PROBE_ROWS:
            raise ValueError(f"for {_PROBE_ROWS} rows its output has shape {output.shape}")
        names: list[str] = []
        for path, leaf in jax.tree.leaves_with_path(carry):
            own = f"core.{jax.tree_util.keystr(path, simple=True, separator='.')}".rstrip(".")
            names.append("hidden" if leaf is output and "hidden" not in names else own)
        found.append(_Form(jax.tree.structure(carry), names, output.shape[1]))

    try:
        jax.eval_shape(trace)
    except Exception as error:
        raise UsageError(
            f"The core {getattr(kind, '__name__', kind)} must be a Flax RNNCellBase that is built with `features`, has "
            "`initialize_carry(key, input_shape)`, and maps `(carry, inputs)` to `(carry, outputs)` for a batch of "
            f"rows, with no other state or randomness. It failed with {describe(error)}"
        ) from error
    return found[0]
