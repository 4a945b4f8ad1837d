"""Which runs can share one compiled program."""

import numpy as np

from shoal.runs.planning import Plan
from shoal.settings import syntax
from shoal.training.coefficients import coefficients_of


def structure(plan: Plan) -> dict[str, str]:
    """Its settings as text, without those that differ between seeds. Of a coefficient, only the shape is left."""
    config = plan.algorithm.config
    numbers = coefficients_of(config.algo, config.schedule)
    data = {f"{prefix}algo.{name}": np.shape(numbers[name]) for name in numbers for prefix in ("", "schedule.")}
    shared = syntax.without(plan.settings, "seed", "num_seeds", "label", "devices")
    return {key: str(data[key]) if key in data else syntax.show(value) for key, value in shared.items()}
