"""The training state as it is stored."""

from shoal.storage.checkpoints import Checkpoint
from shoal.training.cycle import State


def saved(state: State, replay: bool) -> State:
    return state


def restore(checkpoint: Checkpoint, shapes: State) -> State:
    return checkpoint.restore("state", shapes)
