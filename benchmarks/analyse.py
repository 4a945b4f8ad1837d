"""`write FILE` makes a recording of 1,000 episodes of 1,000 steps of 128 slow units, and `FILE` analyses it."""

import json
import sys
from pathlib import Path

import numpy as np

import shoal
from shoal.storage.recording import RecordingWriter, Variable

path = Path(sys.argv[-1])
if sys.argv[1] == "write":
    settings, rng = json.dumps({"algorithm": "ppo", "environment": "walks"}), np.random.default_rng(0)
    writer = RecordingWriter(
        path, {"run": "", "settings": settings, "checkpoint_step": 0, "silenced": "", "open_loop": 0}
    )
    for _ in range(1000):
        hidden = np.tanh(0.05 * rng.normal(size=(1000, 1, 128)).cumsum(0)).astype("f")
        variables = {
            "observation": hidden[..., :8] + rng.normal(size=(1000, 1, 8)).astype("f"),
            "action": rng.integers(4, size=(1000, 1)),
            "reward": (rng.random((1000, 1)) < 0.01).astype("f"),
        }
        writer.append(
            {name: Variable(values, ("time", "agent")) for name, values in variables.items()}
            | {"hidden": Variable(hidden, ("time", "agent", "unit")), "length": Variable(np.array(1000), complete=True)}
        )
    writer.close()
else:
    shoal.inspect(path, f"{path}.html")
    shoal.regress(path, ["observation[0]", "observation[1]", "action"])
