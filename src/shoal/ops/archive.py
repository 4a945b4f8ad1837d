"""An archive of the fittest policy in each cell of a grid of behaviours (Mouret and Clune 2015)."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from shoal.contracts.algorithm import Algorithm
from shoal.contracts.stored import stored_as
from shoal.contracts.types import Tree, Weights
from shoal.ops import trees

_STATIC = {"static": True}


@stored_as("weights", "fitness", "descriptors")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Archive:
    """The fittest policy found so far in each cell of a grid of behaviours.

    Keep one anywhere in an algorithm's state, and the run draws it and offers its cells as `--policy cell:I,J`.

    Args:
        weights: Each cell's elite, shaped like `init_weights` behind a leading axis of cells.
        fitness: What each earned when it entered, and a rival must beat. It is minus infinity for an empty cell. The
            run's table and picture show what each earns in fresh episodes.
        descriptors: The numbers that describe each elite's behaviour.
        names: The descriptors' names.
        ranges: The lowest and highest value of each descriptor. Values beyond them count in the outermost cells.
        cells: Into how many cells each range is divided.

    Example:
        >>> archive = ops.Archive.empty({"w": jnp.zeros(())}, names=("x",), ranges=((0.0, 1.0),), cells=2)
        >>> archive, won = archive.add({"w": jnp.arange(3.0)}, jnp.array([5.0, 7, 1]), jnp.array([[0.1], [0.2], [0.9]]))
        >>> archive.weights["w"].tolist(), won.tolist()
        ([1.0, 2.0], [False, True, True])
    """

    weights: Weights
    fitness: Float[Array, " cell"]
    descriptors: Float[Array, "cell descriptor"]
    names: tuple[str, ...] = field(metadata=_STATIC)
    ranges: tuple[tuple[float, float], ...] = field(metadata=_STATIC)
    cells: int = field(metadata=_STATIC)

    @classmethod
    def empty(
        cls, weights: Weights, names: tuple[str, ...], ranges: tuple[tuple[float, float], ...], cells: int
    ) -> Self:
        """An archive with no elites. Until a cell is filled, it holds `weights`."""
        count = cells ** len(names)
        fitness, descriptors = jnp.full(count, -math.inf, jnp.float32), jnp.zeros((count, len(names)))
        return cls(trees.repeat(weights, count), fitness, descriptors, names, ranges, cells)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the grid, whose cells are numbered row by row."""
        return (self.cells,) * len(self.names)

    @property
    def filled(self) -> Bool[Array, " cell"]:
        """Which cells hold an elite."""
        return self.fitness > -math.inf

    def _cell_of(self, descriptors: Float[Array, "member descriptor"]) -> Int[Array, " member"]:
        """The number of each member's cell."""
        low, high = np.array(self.ranges, np.float32).T
        index = jnp.clip(jnp.floor((descriptors - low) / (high - low) * self.cells), 0, self.cells - 1)
        return jnp.ravel_multi_index(tuple(jnp.int32(index).T), self.shape, mode="clip")

    def add(self, weights: Weights, fitness: Array, descriptors: Array) -> tuple[Self, Bool[Array, " member"]]:
        """The new archive, and which members entered it. A member must beat its cell's elite, and be finite."""
        finite = jnp.isfinite(fitness) & jnp.isfinite(descriptors).all(-1)
        cell, fitness = self._cell_of(descriptors), jnp.where(finite, fitness, -math.inf)
        member = jnp.arange(len(fitness))
        best = (fitness > self.fitness[cell]) & (fitness == self.fitness.at[cell].max(fitness)[cell])
        # Of members that tie for a cell only the first enters, or the order of writes would decide.
        first = jnp.full(len(self.fitness), len(member)).at[cell].min(jnp.where(best, member, len(member)))
        won = first[cell] == member

        def written(old: Array, new: Array) -> Array:
            return old.at[jnp.where(won, cell, len(old))].set(new, mode="drop")

        old, new = (self.weights, self.fitness, self.descriptors), (weights, fitness, descriptors)
        weights, fitness, descriptors = jax.tree.map(written, old, new)
        return replace(self, weights=weights, fitness=fitness, descriptors=descriptors), won

    def sample(self, key: Array, count: int) -> Weights:
        """Elites drawn uniformly, with replacement. An empty archive gives the weights that it began with."""
        drawn = jax.random.randint(key, (count,), 0, jnp.maximum(self.filled.sum(), 1))
        return trees.take(self.weights, jnp.nonzero(self.filled, size=len(self.filled))[0][drawn])


def state_shapes(algorithm: Algorithm) -> Tree:
    return jax.eval_shape(lambda key: algorithm.init(algorithm.init_weights(key), key), jax.random.PRNGKey(0))


def is_archive(node: object) -> bool:
    return isinstance(node, Archive)


def archives_in(state: Tree) -> list[Archive]:
    return list(filter(is_archive, jax.tree.leaves(state, is_archive)))
