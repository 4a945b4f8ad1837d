"""Recordings made from arrays."""

import json

import numpy as np

from shoal.storage.recording import RecordingWriter, Variable


def recording(path, hidden, lengths=None, observation=None, **info):
    """`hidden` is `episode time unit`, or `episode time agent unit`. Each info is `episode time`, or `episode`."""
    hidden = hidden[:, :, None] if hidden.ndim == 3 else hidden
    settings = json.dumps({"algorithm": "ppo", "environment": "simulated"})
    writer = RecordingWriter(
        path, {"run": "", "settings": settings, "checkpoint_step": 1, "silenced": "", "open_loop": 0}
    )
    for episode, length in enumerate([hidden.shape[1]] * len(hidden) if lengths is None else lengths):
        variables = {
            "hidden": Variable(hidden[episode, :length], ("time", "agent", "unit")),
            "length": Variable(np.array(length), complete=True),
        }
        if observation is not None:
            variables["observation"] = Variable(observation[episode, :length, None], ("time", "agent"))
        for name, values in info.items():
            part = np.asarray(values[episode])
            variables[f"info.{name}"] = (
                Variable(part[:length], ("time", "agent")[: part.ndim]) if part.ndim else Variable(part)
            )
        writer.append(variables)
    writer.close()
    return path


def walks(rng, *shape):
    """Slow signals, along the second axis."""
    return rng.normal(size=shape).cumsum(1)
