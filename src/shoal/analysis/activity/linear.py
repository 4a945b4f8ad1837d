"""The share of each unit's variance that some columns explain beyond the others, by least squares."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shoal.analysis.activity import nulls
from shoal.analysis.activity.nulls import ROUNDING, Columns, Steps

MOST_COLUMNS = 128


class Term(NamedTuple):
    """The columns that stand for one variable. Their values are about 1 in size."""

    label: str
    width: int
    columns: Columns


def variance(hidden: np.ndarray, blocks: list[Steps]) -> np.ndarray:
    """Each unit's, with a floor so that a silent unit is explained by nothing."""
    count, first, second = 0, 0.0, 0.0
    for steps in blocks:
        rows = hidden[steps].astype(float).reshape(-1, hidden.shape[-1])
        count, first, second = count + len(rows), first + rows.sum(0), second + np.einsum("su,su->u", rows, rows)
    return np.maximum(second / count - (first / count) ** 2, 1e-12)


def shares(hidden: np.ndarray, terms: Sequence[Term], real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What each term adds to the others, with axes `term unit`, and what they all explain together."""
    model = _Model(hidden, terms, nulls.all_steps(real))
    return np.array([model.added([index])[0] for index in range(len(terms))]), model.added(range(len(terms)))[0]


def exchanged_shares(hidden: np.ndarray, terms: Sequence[Term], real: np.ndarray, permutations: int) -> np.ndarray:
    """What each term adds to the others and to the time course that episodes share, as recorded and in each exchange.

    Its axes are `1+permutations term unit`, and it is NaN without a null.
    """
    nulls.at_least(1, permutations=permutations)
    effects = np.full((1 + permutations, len(terms), hidden.shape[-1]), np.nan)
    label = ", ".join(term.label for term in terms)
    if not nulls.has_enough_episodes(real, label):
        return effects
    if (width := sum(term.width for term in terms)) > MOST_COLUMNS:
        nulls.caution(f"'{label}' has no p-value: a null takes {MOST_COLUMNS} levels or lags, and it has {width}.")
        return effects
    model = _Model(hidden, terms, nulls.exchangeable_steps(real), permutations)
    for index, term in enumerate(terms):
        added = model.added([index])
        if not model.bases([index])[0].size:
            others = ", or the other variables determine it" * (len(terms) > 1)
            nulls.caution(
                f"'{term.label}' has no p-value: it is constant, or the same in all episodes of like length{others}."
            )
        elif added.std(0).max() <= ROUNDING:
            nulls.caution(f"'{term.label}' has no p-value: exchanging episodes of like length changes nothing.")
        else:
            effects[:, index] = added
    return effects


class _Model:
    """A regression on a constant and some terms, held as the sums of products that determine it.

    With `permutations`, it is also on the time course.
    """

    def __init__(self, hidden: np.ndarray, terms: Sequence[Term], blocks: list[Steps], permutations: int = 0) -> None:
        tables = [*(term.columns for term in terms), hidden.__getitem__]
        *variables, activity = (nulls.without_time_course(each, blocks) for each in tables) if permutations else tables

        def design(steps: Steps) -> np.ndarray:
            return np.concatenate([np.ones((*steps[1].shape, 1)), *(columns(steps) for columns in variables)], -1)

        sums = nulls.products(
            design, lambda steps: np.concatenate([design(steps), activity(steps)], -1), blocks, permutations
        )
        self._owners = np.repeat(np.arange(-1, len(terms)), [1, *(term.width for term in terms)])
        self._with_design, self._with_hidden = np.split(sums, [len(self._owners)], -1)
        self._gram, self._count = self._with_design[0], sums[0, 0, 0]
        self._squares = self._count * variance(hidden, blocks)

    def bases(self, tested: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Mixtures of columns that are orthonormal over the steps: for what is new in `tested`, and for the others."""
        columns, is_tested = np.eye(len(self._owners)), np.isin(self._owners, tested)
        others = self._orthonormal(columns[:, ~is_tested])
        return self._orthonormal((columns - others @ others.T @ self._gram)[:, is_tested]), others

    def added(self, tested: Sequence[int]) -> np.ndarray:
        """Only what is new in the tested terms is exchanged, and the whole model is then fitted again.

        That is Smith's scheme (Winkler et al. 2014), so a variable earns nothing by its likeness to the others.
        """
        new, others = self.bases(tested)
        overlap = new.T @ self._with_design @ others
        explained = new.T @ self._with_hidden - overlap @ (others.T @ self._with_hidden[0])
        gram = (1 + ROUNDING) * np.eye(new.shape[1]) - overlap @ overlap.mT
        return (explained * np.linalg.solve(gram, explained)).sum(1) / self._squares

    def _orthonormal(self, mixtures: np.ndarray) -> np.ndarray:
        values, vectors = np.linalg.eigh(mixtures.T @ self._gram @ mixtures)
        kept = values > ROUNDING * self._count
        return mixtures @ vectors[:, kept] / np.sqrt(values[kept])
