"""Plays a Gymnasium episode with an exported policy, and no JAX: python examples/play_onnx.py FILE.onnx CartPole-v1"""

import json
import sys

import gymnasium
import numpy as np
import onnxruntime


def play(path, task, seed=0):
    session, env = onnxruntime.InferenceSession(path), gymnasium.make(task)
    first = json.loads(session.get_modelmeta().custom_metadata_map["initial_carry"])
    carry = {name: np.float32([value]) for name, value in first.items()}  # Every array is a batch, here of one.
    (observation, _), earned, done = env.reset(seed=seed), 0.0, False
    while not done:
        inputs = {"observation": np.float32([observation]), **carry}
        action, *remembered = session.run(["action", *(f"next_{name}" for name in carry)], inputs)
        carry = dict(zip(carry, remembered, strict=True))
        observation, reward, terminated, truncated, _ = env.step(action[0])
        earned, done = earned + reward, terminated or truncated
    return earned


if __name__ == "__main__":
    print(f"return {play(*sys.argv[1:]):g}")
