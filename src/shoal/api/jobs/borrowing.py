"""`init.run`: starting from another run's networks. Only arrays are read, so that run need not be trusted."""

from shoal.contracts import spaces
from shoal.contracts.types import EnvSpec, Weights
from shoal.storage import checkpoints, selection
from shoal.storage.run import RunFolder
from shoal.support.console import say
from shoal.support.errors import UsageError


def borrow(folder: RunFolder, checkpoint: str, spec: EnvSpec, shapes: Weights) -> Weights:
    """The networks and statistics of `shapes` that the other run has too."""
    folder.check_single()
    step, _, arrays = selection.read_policy(folder.path, checkpoint, None)
    theirs = {name.partition(".")[0] for name in arrays}
    shared = {name: part for name, part in shapes.items() if name in theirs}
    if not shared:
        raise UsageError(
            f"init.run={folder.path} has weights for {', '.join(sorted(theirs))}, but this run needs "
            f"{', '.join(shapes)}. Use the same teams and selfplay.shared."
        )
    if ("statistics" in shapes) != ("statistics" in theirs):
        wanted = str("statistics" in theirs).lower()
        raise UsageError(f"{folder.path} was trained with algo.normalise_observations={wanted}. Use the same here.")
    borrowed = checkpoints.fill(shared, arrays, f"init.run={folder.path}")
    if "statistics" not in shapes:
        _check_byte_scales(folder, spec)
    for name in sorted(arrays.keys() - checkpoints.named(shared).keys()):
        # A deterministic policy can do without a stochastic one's spread, but not without a layer.
        if name.partition(".")[0] in shared and not name.startswith("actor.spread"):
            raise UsageError(
                f"init.run={folder.path} has the layer '{name}', which these settings lack. Match its net.* settings, "
                "and a Q-learner's algo.duelling."
            )
    fresh = f" It has no {' or '.join(shapes.keys() - theirs)} to give." if shapes.keys() - theirs else ""
    say(f"Starting from the {', '.join(shared)} of {folder.path} at step {step:,}.{fresh}")
    return borrowed


def _check_byte_scales(folder: RunFolder, spec: EnvSpec) -> None:
    theirs = dict(spaces.leaves(folder.spec().observation))
    for name, ours in spaces.leaves(spec.observation):
        if name in theirs and ours.dtype == theirs[name].dtype and ours.byte_scale != theirs[name].byte_scale:
            raise UsageError(
                f"init.run={folder.path} learnt from bytes divided by {theirs[name].byte_scale}, not "
                f"{ours.byte_scale}. Use the same bounds, and conventions={folder.settings()['conventions']}."
            )
