"""Hopper's own speed under the actions that a training gave it: python benchmarks/alone.py FOLDER EVERY

Train on `Noted` with `env.folder=FOLDER` first. The speed is a median over intervals of EVERY steps but the first.
"""

import json
import os
import pickle
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import gymnasium

CALLS = []


def hopper():
    return gymnasium.make("Hopper-v5", disable_env_checker=True)


class Noted(gymnasium.Wrapper):
    """Hopper, which writes down every reset and step of its process."""

    def __init__(self, folder):
        super().__init__(hopper())
        self.file = Path(folder) / f"{os.getpid()}.pickle"

    def reset(self, *, seed=None, options=None):
        CALLS.append((id(self), seed, None))
        return self.env.reset(seed=seed)

    def step(self, action):
        CALLS.append((id(self), None, action.copy()))
        return self.env.step(action)

    def close(self):
        self.file.write_bytes(pickle.dumps(CALLS))


def speeds(calls, every):
    envs, steps = defaultdict(hopper), 0
    replayed = [(envs[name], seed, action) for name, seed, action in calls]
    started = time.perf_counter()
    for env, seed, action in replayed:
        if action is None:
            env.reset(seed=seed)
            continue
        env.step(action)
        if (steps := steps + 1) % every == 0:
            yield every / (time.perf_counter() - started)
            started = time.perf_counter()


if __name__ == "__main__":
    of_worker = max(Path(sys.argv[1]).iterdir(), key=lambda file: file.stat().st_size)
    intervals = list(speeds(pickle.loads(of_worker.read_bytes()), int(sys.argv[2])))
    print(json.dumps({"speed": statistics.median(intervals[1:])}))
