"""Trains shoal on a task that it cannot name until it reaches a score. Its argument is an entry of race.py, as JSON."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

started, race = time.perf_counter(), SimpleNamespace(**json.loads(sys.argv[1]))

import shoal  # noqa: E402

returns = []


def watch(line):
    returns.append(line["eval/return"])
    print(json.dumps({"steps": line["step"], "best": max(returns)}))
    if returns[-1] >= race.score or time.perf_counter() - started >= race.patience:
        sys.exit()


settings = {
    "env.body": race.body,
    "steps": race.budget,
    "seed": race.seed,
    "eval": {"every": race.every, "episodes": 5, "greedy": True, "absolute_episodes": 0},
}
shoal.train(race.algorithm, f"{Path(__file__).parents[1]}/unseen.py:mujoco", settings, on_metrics=watch)
