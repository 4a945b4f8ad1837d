"""`evaluate`: the scores of a checkpoint."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoal.envs.registry import Source
from shoal.policies.evaluation import Trial
from shoal.policies.intervening import During, Experiment, Levels, Numbers, Target
from shoal.training.playing.evaluation import as_json, team_score
from shoal.training.playing.interventions import Intervene


def evaluate(
    run: str | Path,
    settings: Mapping[str, Any] | None = None,
    *,
    checkpoint: str | int = "last",
    policy: str | None = None,
    env: Source | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    silence: Target = None,
    clamp: Levels = None,
    stimulate: Levels = None,
    during: During = None,
    agents: Numbers = None,
    intervene: Intervene | str | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Scores a checkpoint. With no options, this reproduces the score that was logged at its step.

    Args:
        run: Its folder.
        settings: `env.*`, `eval.greedy`, `eval.info`, `non_finite` and `workers`. With teams, also
            `teams.NAME.policy` and `eval.opponent`.
        checkpoint: `last`, `best` or a step.
        policy: Which of the run's policies, if it has several. By default, the one that earned the logged score.
        env: Another environment with the same spaces, as an id or a factory.
        episodes: How many. By default, `eval.episodes`.
        seed: Picks other episodes.
        silence: Hidden units to hold at zero: numbers, or text like `3,7,10-20` or `all`. Or a `Direction`.
        clamp: The level at which to hold each group of units, or the activity along a direction: `{"3,7": 0.5}`.
        stimulate: Likewise, what to add at each step.
        during: The steps at which those three apply, counted from 0: `(3, 7)` with both ends, `3`, or `"3-"`.
        agents: The agents to which they apply. By default, all that are under test.
        intervene: A JAX function `(carry, time, info) -> carry` for one episode, or its `file.py:name`. It changes the
            core's new carry at each step, after the three above and before anything reads it.
        trust: Import the code that the run folder names.

    Returns:
        `step`, the mean `return` and `length`, each episode's `returns` and `lengths`, and the mean of each of the
        environment's own metrics and of `eval.info`. With teams, `team_returns` has each one's mean.

    Example:
        >>> len(shoal.evaluate(run, episodes=5)["returns"])
        5
    """
    trial = Trial(
        run, settings, checkpoint=checkpoint, policy=policy, env=env, episodes=episodes, seed=seed, trust=trust
    )
    with contextlib.closing(trial):
        plan = trial.plan(Experiment(silence, clamp, stimulate, during, agents, intervene))
        evaluator = trial.evaluator(control=plan.control)
        scores = evaluator.scores(trial.loaded.params, trial.seeds)
    plan.warn_if_never_reached(int(scores["length"].max()))
    means = evaluator.means(scores)
    teams = {name: means.pop(team_score(name)) for name in trial.loaded.spec.teams or ()}
    return {
        "step": trial.loaded.step,
        **means,
        **({"team_returns": teams} if teams else {}),
        "returns": list(map(as_json, scores["return"])),
        "lengths": scores["length"].astype(int).tolist(),
    }
