"""The share of each unit's variance that some columns explain beyond the others, by least squares."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shoal.studies.activity import nulls
from shoal.studies.activity.nulls import ROUNDING, Columns, Steps

MOST_COLUMNS = 128


class Term(NamedTuple):
    """The columns that stand for one variable. Their values are about 1 in size."""

    label: str
    width: int
    columns: Columns


def variance(hidden: np.ndarray, blocks: list[Steps]) -> np.ndarray:
    """Each unit's variance, with a floor so that a silent unit is explained by nothing."""
    count, first, second = 0, 0.0, 0.0
    for steps in blocks:
        rows = hidden[steps].astype(float).reshape(-1, hidden.shape[-1])
        count, first, second = count + len(rows), first + rows.sum(0), second + np.einsum("su,su->u", rows, rows)
    return np.maximum(second / count - (first / count) ** 2, 1e-12)


def shares(hidden: np.ndarray, terms: Sequence[Term], valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What each term adds to the others, with axes `term unit`, and what they all explain together."""
    model = _Model(hidden, terms, nulls.all_steps(valid))
    return np.array([model.added([index])[0] for index in range(len(terms))]), model.added(range(len(terms)))[0]


def exchanged_shares(hidden: np.ndarray, terms: Sequence[Term], valid: np.ndarray, permutations: int) -> np.ndarray:
    """What each term adds to the others and to the time course that episodes share, as recorded and in each exchange.

    Its axes are `1+permutations term unit`, and it is NaN without a null. For one term the test is exact. Beside other
    terms it cannot be, and exchanges alone find too much: they also part a unit from whatever sets its spread. So each
    draw of the null is then the larger of an exchange and a flip of episodes' signs, which keeps that link.
    """
    nulls.at_least(1, permutations=permutations)
    effects = np.full((1 + permutations, len(terms), hidden.shape[-1]), np.nan)
    label = ", ".join(term.label for term in terms)
    if not nulls.has_enough_episodes(valid, label):
        return effects
    if (width := sum(term.width for term in terms)) > MOST_COLUMNS:
        nulls.caution(f"'{label}' has no p-value: a null takes {MOST_COLUMNS} levels or lags, and it has {width}.")
        return effects
    if not (blocks := nulls.exchangeable_steps(valid)):
        nulls.caution(f"'{label}' has no p-value: no two episodes have it at the same step.")
        return effects
    model = _Model(hidden, terms, blocks, permutations)
    for index, term in enumerate(terms):
        added = model.added([index])
        if not model.bases([index])[0].size:
            others = ", or the other variables determine it" * (len(terms) > 1)
            nulls.caution(
                f"'{term.label}' has no p-value: it is constant, or the same in all episodes of like length{others}."
            )
        elif (np.abs(added[1:] - added[0]).max(1) <= ROUNDING).mean() >= nulls.LEVEL:
            nulls.caution(
                f"'{term.label}' has no p-value: too few episodes differ at equal steps for one under {nulls.LEVEL}."
            )
        else:
            effects[:, index] = added if len(terms) == 1 else np.maximum(added, model.added_if_flipped([index]))
    return effects


class _Model:
    """A regression on some terms and a constant, held as the sums of products that determine it.

    With `permutations`, the time course takes the constant's place.
    """

    def __init__(self, hidden: np.ndarray, terms: Sequence[Term], blocks: list[Steps], permutations: int = 0) -> None:
        tables = [*(term.columns for term in terms), hidden.__getitem__]
        *variables, activity = map(nulls.without_time_course, tables) if permutations else tables
        constants = 0 if permutations else 1

        def design(steps: Steps) -> np.ndarray:
            return np.concatenate([np.ones((*steps[1].shape, constants)), *(each(steps) for each in variables)], -1)

        def everything(steps: Steps) -> np.ndarray:
            return np.concatenate([design(steps), activity(steps)], -1)

        self._exchanged = nulls.products(design, everything, blocks, permutations)
        self._flipped = functools.cache(lambda: nulls.flipped_products(design, everything, blocks, permutations))
        self._owners = np.repeat(np.arange(-1, len(terms)), [constants, *(term.width for term in terms)])
        self._gram, self._with_hidden = np.split(self._exchanged[0], [len(self._owners)], -1)
        self._count = sum(time.size for _, time in blocks)
        self._squares = self._count * variance(hidden, blocks)

    def bases(self, tested: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Mixtures of columns that are orthonormal over the steps: for what is new in `tested`, and for the others."""
        columns, is_tested = np.eye(len(self._owners)), np.isin(self._owners, tested)
        others = self._orthonormal(columns[:, ~is_tested])
        return self._orthonormal((columns - others @ others.T @ self._gram)[:, is_tested]), others

    def added(self, tested: Sequence[int]) -> np.ndarray:
        """The share of variance that the `tested` terms add to the others, as recorded and in each exchange.

        Only what is new in them is exchanged, and the whole model is then fitted again. That is Smith's scheme
        (Winkler et al. 2014), so a variable earns nothing by its likeness to the others.
        """
        return self._refitted(tested, self._exchanged, np.zeros_like(self._gram))

    def added_if_flipped(self, tested: Sequence[int]) -> np.ndarray:
        """The share that the `tested` terms add, with a random sign for each episode in place of an exchange."""
        return self._refitted(tested, *self._flipped())

    def _refitted(self, tested: Sequence[int], sums: np.ndarray, course: np.ndarray) -> np.ndarray:
        """The share that the `tested` terms add once they are rearranged.

        `sums` are the rearranged design's products with the design and the activity, and `course` its time course's.
        """
        new, others = self.bases(tested)
        with_design, with_hidden = np.split(new.T @ sums, [len(self._owners)], -1)
        overlap = with_design @ others
        explained = with_hidden - overlap @ (others.T @ self._with_hidden)
        gram = (1 + ROUNDING) * np.eye(new.shape[1]) - overlap @ overlap.mT - new.T @ course @ new
        return (explained * np.linalg.solve(gram, explained)).sum(1) / self._squares

    def _orthonormal(self, mixtures: np.ndarray) -> np.ndarray:
        values, vectors = np.linalg.eigh(mixtures.T @ self._gram @ mixtures)
        kept = values > ROUNDING * self._count
        return mixtures @ vectors[:, kept] / np.sqrt(values[kept])
