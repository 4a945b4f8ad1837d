"""The settings that reach compiled code as data, in the training state, so that changing one compiles nothing."""

import copy
from typing import Any

import numpy as np

from shoal.contracts.algorithm import Algorithm
from shoal.settings.algo import AlgoSettings
from shoal.settings.fields import TRACED

Coefficients = dict[str, Any]


def coefficients_of(settings: AlgoSettings) -> Coefficients:
    """Every float, and every whole number that is marked as traced."""
    fields = type(settings).model_fields
    return {
        name: np.float32(value)
        for name, value in settings
        if isinstance(value, float) or (value is not None and TRACED in fields[name].metadata)
    }


def with_coefficients(algorithm: Algorithm, coefficients: Coefficients) -> Algorithm:
    """A copy whose settings hold these values, as do those of any algorithm that it is composed from."""
    traced = copy.copy(algorithm)
    traced.settings = algorithm.settings.model_copy(update=coefficients)
    for name, part in vars(algorithm).items():
        if isinstance(part, Algorithm):
            setattr(traced, name, with_coefficients(part, coefficients))
    return traced
