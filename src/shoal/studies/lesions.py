"""`lesion`: what silencing a set of units costs, against random sets of the same size."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shoal.analysis.statistics import mean_with_interval
from shoal.envs.registry import Source
from shoal.policies.evaluation import PolicyEvaluation
from shoal.policies.intervening import During, Experiment, Numbers, Treatment, hidden_widths
from shoal.support.console import say
from shoal.support.errors import TrainingError, UsageError

_MOST_CONTROLS = 100_000
_LEVEL = 0.05


def lesion(
    run: str | Path,
    units: Numbers,
    settings: Mapping[str, Any] | None = None,
    *,
    controls: int = 99,
    during: During = None,
    agents: Numbers = None,
    checkpoint: str | int = "last",
    policy: str | None = None,
    env: Source | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Silences some units, and then random sets of as many, each on the same episodes.

    The random sets are drawn from all units, so they may overlap the chosen one. That keeps the test exact.

    Args:
        run: Its folder.
        units: Numbers, or text like `3,7,10-20`. Choose them on other episodes than these.
        settings: As for `evaluate`.
        controls: How many random sets. The smallest p-value is 1 / (`controls` + 1).
        during: The steps at which units are silenced, as for `evaluate`.
        agents: The agents in which they are.
        checkpoint: `last`, `best` or a step.
        policy: Which of the run's policies, if it has several.
        env: Another environment with the same spaces, as an id or a factory.
        episodes: How many, for each set. By default, `eval.episodes`.
        seed: Picks other episodes and other sets.
        trust: Import the code that the run folder names.

    Returns:
        The `step`, the `units`, and the mean return when `intact`, when `lesioned`, and for each of the `controls`,
        whose sets are `control_units`. `p_value` is the chance that a random set does at least as much harm.
        `interval` covers lesioned minus intact, and `interval_to_controls` lesioned minus these controls' mean. Both
        are 95% intervals over episodes, or `None` with under three episodes, or if no set changed any return.

    Example:
        >>> len(shoal.lesion(run, "0-1", controls=19, episodes=4)["controls"])
        19
    """
    if not isinstance(controls, int | np.integer) or not 1 <= controls <= _MOST_CONTROLS:
        raise UsageError(f"`controls` must be a whole number from 1 to {_MOST_CONTROLS:,}, not {controls!r}.")
    evaluation = PolicyEvaluation(
        run, settings, checkpoint=checkpoint, policy=policy, env=env, episodes=episodes, seed=seed, trust=trust
    )
    with contextlib.closing(evaluation):
        treatment = evaluation.treatment(Experiment(silence=units, during=during, agents=agents))
        chosen, generator = _chosen(treatment), np.random.default_rng(evaluation.config.seed)
        width = _width(evaluation, treatment, chosen)
        if (controls + 1) * _LEVEL <= 1:
            say(f"Warning: with {controls} controls, p cannot be under {_LEVEL}. Use 20 or more.")
        random = [np.append(generator.permutation(chosen[:width]), chosen[width:]) for _ in range(controls)]
        sets = [np.zeros_like(chosen), chosen, *random]
        scores = [
            evaluation.evaluator(control=treatment.silencing(each).control).scores(
                evaluation.loaded.params, evaluation.seeds
            )
            for each in sets
        ]
    treatment.warn_if_never_reached(int(scores[0]["length"].max()))
    returns = _finite_episodes(np.array([each["return"] for each in scores]))
    return {
        "step": evaluation.loaded.step,
        "units": np.flatnonzero(chosen).tolist(),
        **compare_returns(returns[0], returns[1], returns[2:]),
        "control_units": [np.flatnonzero(each).tolist() for each in sets[2:]],
    }


def _chosen(treatment: Treatment) -> np.ndarray:
    if treatment.silenced is None or not treatment.silenced.any():
        raise UsageError("A lesion needs units, like 3,7,10-20. To silence a direction, use `eval`.")
    return treatment.silenced


def _width(evaluation: PolicyEvaluation, treatment: Treatment, chosen: np.ndarray) -> int:
    """How many units the controls are drawn from."""
    assert treatment.intervention
    width, *wider = sorted(hidden_widths(evaluation.loaded, treatment.intervention.agents))
    if wider:
        raise UsageError(f"These agents have {width} and {wider[0]} units. Choose one team's, with `agents`.")
    if chosen[:width].all():
        raise UsageError("A lesion of every unit has no control. Choose fewer, or use `eval` with --silence all.")
    return width


def _finite_episodes(returns: np.ndarray) -> np.ndarray:
    """The returns, with axes `set episode`, of the episodes that every set finished, so that they stay paired."""
    kept = np.isfinite(returns).all(0)
    if not kept.any():
        raise TrainingError("Every episode met NaN or inf under one of the sets, so there is nothing to compare.")
    if not kept.all():
        say(f"Warning: {(~kept).sum()} episode(s) met NaN or inf under one of the sets, and are left out of all.")
    return returns[:, kept]


def compare_returns(intact: np.ndarray, lesioned: np.ndarray, controls: np.ndarray) -> dict[str, Any]:
    """The means, the p-value and the intervals, from each episode's return. `controls` has axes `set episode`.

    A lesion may spoil an episode too rarely to have been seen to. So each interval allows for one more episode, with
    the largest change that any set made.
    """
    reach = np.abs(np.vstack([lesioned, controls]) - intact).max()
    as_harmful = (controls - lesioned).mean(1) <= 0  # Two equal rows' own means may be rounded differently.

    def interval(differences: np.ndarray) -> list[float] | None:
        _, low, high = mean_with_interval(differences, -reach, reach)
        return None if np.isnan(low) else [float(low), float(high)]

    return {
        "intact": float(intact.mean()),
        "lesioned": float(lesioned.mean()),
        "controls": controls.mean(1).tolist(),
        "p_value": float((1 + as_harmful.sum()) / (1 + len(controls))),
        "interval": interval(lesioned - intact),
        "interval_to_controls": interval(lesioned - controls.mean(0)),
    }
