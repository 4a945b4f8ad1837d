"""A Gymnasium task's own speed under random actions, with its resets: python benchmarks/alone.py ID"""

import json
import sys
import time

import gymnasium

env = gymnasium.make(sys.argv[1], disable_env_checker=True)
env.reset(seed=0)
actions = [env.action_space.sample() for _ in range(30_000)]
started = time.perf_counter()
for action in actions:
    _, _, terminated, truncated, _ = env.step(action)
    if terminated or truncated:
        env.reset()
print(json.dumps({"speed": len(actions) / (time.perf_counter() - started)}))
