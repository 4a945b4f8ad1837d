"""Trains shoal with its shipped settings until it reaches a score: run_shoal.py ALGORITHM ENV SCORE EVERY SECONDS"""

import json
import sys
import time

started = time.perf_counter()
algorithm, task = sys.argv[1:3]
score, every, seconds = map(float, sys.argv[3:])

import shoal  # noqa: E402

returns = []


def watch(line):
    returns.append(line["eval/return"])
    print(json.dumps({"steps": line["step"], "best": max(returns)}))
    if returns[-1] >= score or time.perf_counter() - started >= seconds:
        sys.exit()


settings = {"eval.every": every, "eval.episodes": 5, "eval.greedy": True, "eval.absolute_episodes": 0}
shoal.train(algorithm, f"gymnasium/{task}", settings, on_metrics=watch)
