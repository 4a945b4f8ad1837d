"""`init.run`: starting from another run's networks. No code that it names is run, so that run need not be trusted."""

import contextlib
import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from shoal.contracts import spaces
from shoal.contracts.types import EnvSpec, Weights
from shoal.settings import rosters, syntax
from shoal.settings.conventions import as_setting
from shoal.settings.sections import AlgoSettings
from shoal.setup.borrowing import borrowed, with_deviation
from shoal.storage import opponents
from shoal.storage.policy_file import open_run, read_policy
from shoal.storage.run import PARENT, RunFolder, readable_steps
from shoal.support import imports
from shoal.support.console import say
from shoal.support.errors import UsageError

_OF_THE_ALGORITHM = ("normalise_observations", "share_parameters", "agent_id", "duelling", "previous_action_reward")
_OF_A_TRANSFORMER = ("blocks", "heads", "memory_steps")
_NOT_IN_THE_SHAPES = ("inputs", "activation", "core_activation", "core_tau", "image_axis", "heads", "memory_steps")
"""Settings of a network's form whose change leaves every array fitting."""


@dataclass(frozen=True)
class Parent:
    """One stored policy of another run."""

    folder: RunFolder
    step: int
    name: str
    arrays: dict[str, np.ndarray]

    @classmethod
    def read(cls, run: str | Path, checkpoint: str) -> "Parent":
        folder = open_run(Path(run).expanduser().resolve())
        folder.check_single()
        return cls(folder, *read_policy(folder, checkpoint, None))

    @classmethod
    def find(cls, run: str, checkpoint: str, checksum: str | None, home: Path | None) -> "Parent":
        """The weights that a run's `init.*` settings name, or else the copy of them in its folder `home`."""
        try:
            parent = cls.read(run, checkpoint)
            if checksum not in (None, parent.checksum):
                raise UsageError(
                    f"The checkpoint '{checkpoint}' of {run} no longer holds the weights that init.checksum names. "
                    "To start from it as it now is, give init.run again."
                )
        except UsageError as error:
            if not (home and readable_steps(home / PARENT)):
                copy = f" A run that began with these weights has a copy, in RUN/{PARENT}." * bool(checksum)
                raise UsageError(f"init.run cannot be read. {error}{copy}") from error
            return cls.read(home / PARENT, str(readable_steps(home / PARENT)[-1]))
        return parent

    @cached_property
    def checksum(self) -> str:
        content = b"".join(self.arrays[name].tobytes() for name in sorted(self.arrays))
        return f"sha256-{hashlib.sha256(content).hexdigest()[:16]}"

    def keep(self, home: Path) -> None:
        """Copies the policy into a run's folder, since its own run may be moved, deleted or trained further."""
        if not (home / PARENT).exists():
            weights = {unquote(name): array for name, array in self.arrays.items()}
            opponents.save(home / PARENT, self.folder.settings(), self.folder.spec(), self.step, self.name, weights)

    def form(self, algo: type[AlgoSettings]) -> dict[str, Any]:
        """The parent's settings that shape a network, as defaults for an algorithm with the settings `algo`.

        Code is left out, unless this process passed it, since nobody has vouched for it. So is the lack of a core,
        which `rec_ppo` promises.
        """
        own = [f"algo.{name}" for name in (*_OF_THE_ALGORITHM, *_OF_A_TRANSFORMER) if name in algo.model_fields]

        def shapes_a_network(key: str) -> bool:
            return key in own or (key.startswith(("net.", "critic.")) and not key.endswith(".core_noise"))

        return {
            key: value
            for key, value in self.folder.settings().items()
            if shapes_a_network(_of_any_team(key))
            and value != "none"
            and (not _is_code(value) or imports.was_given(value))
        }

    def has_critic(self, name: str | None) -> bool:
        """Whether it has a critic of that name which has learnt from its actor's own play, and not only from data."""
        has_played = "num_envs" in self.folder.settings()
        return has_played and any(name in path.split(".")[:2] for path in self.arrays)

    def borrow(self, settings: dict[str, Any], spec: EnvSpec, shapes: Weights) -> Weights:
        """The arrays of `shapes` that it has too, for a run with those `settings`. The others are `None`."""
        path, theirs = self.folder.path, {name.partition(".")[0] for name in self.arrays}
        if not theirs & shapes.keys():
            raise UsageError(
                f"init.run={path} has weights for {', '.join(sorted(theirs))}, but this run needs "
                f"{', '.join(shapes)}. Use the same teams and selfplay.shared."
            )
        if ("statistics" in shapes) != ("statistics" in theirs):
            wanted = str("statistics" in theirs).lower()
            raise UsageError(f"{path} was trained with algo.normalise_observations={wanted}. Use the same here.")
        self._check_form(settings, with_critic=False)  # Another form explains a misfit better than its arrays do.
        arrays = {unquote(name): array for name, array in self.arrays.items()}
        arrays = with_deviation(shapes, arrays) if settings.get("init.critic_warmup") else arrays
        weights, taken, anew = borrowed(shapes, arrays, settings.get("init.fresh", ()), f"init.run={path}")
        if "statistics" not in shapes:
            self._check_byte_scales(spec)
        self._check_form(
            settings, with_critic=any({"critic", "critics", "mixer"} & set(name.split(".")) for name in taken)
        )
        others = f" These start anew: {', '.join(anew)}." * bool(anew)
        say(f"Starting from the {', '.join(taken)} of {path} at step {self.step:,}.{others}")
        return weights

    def _check_form(self, ours: dict[str, Any], with_critic: bool) -> None:
        """Refuses settings under which the same weights would compute something else."""
        theirs = self.folder.settings()
        for key in sorted(ours.keys() | theirs.keys()):
            common = _of_any_team(key)
            section, _, name = common.partition(".")
            then, now = (settings.get(key, settings.get(common, ...)) for settings in (theirs, ours))
            if section not in ("net", "algo", *["critic"] * with_critic) or ... in (then, now):
                continue
            loses_code = name in ("encoder", "core") and _is_code(then) and not _is_code(now)
            if loses_code or (name in _NOT_IN_THE_SHAPES and then != now):
                raise UsageError(
                    f"init.run={self.folder.path} was trained with {key}={syntax.show(then)}, and its weights would "
                    f"compute something else with {syntax.show(now)}. Use the same here."
                )

    def _check_byte_scales(self, spec: EnvSpec) -> None:
        theirs = dict(spaces.leaves(self.folder.spec().observation))
        for name, ours in spaces.leaves(spec.observation):
            if name in theirs and ours.dtype == theirs[name].dtype and ours.byte_scale != theirs[name].byte_scale:
                raise UsageError(
                    f"init.run={self.folder.path} learnt from bytes divided by {theirs[name].byte_scale}, not "
                    f"{ours.byte_scale}. Use the same bounds, and {as_setting(self.folder.settings())}."
                )


def pinned(given: dict[str, Any], algo: type[AlgoSettings]) -> tuple[dict[str, Any], dict[str, Any], bool]:
    """A new run's `init.*` settings, naming the very weights from any folder, and the form of their network.

    The last value says whether they are a whole actor that comes without a critic of its play.
    """
    if not given.get("init.run"):
        return {}, {}, False
    checkpoint = str(given.get("init.checkpoint", "last"))
    parent = Parent.find(str(given["init.run"]), checkpoint, given.get("init.checksum"), None)
    names = {
        "init.run": str(parent.folder.path),
        "init.checkpoint": str(parent.step) if checkpoint == "last" else checkpoint,
        "init.checksum": parent.checksum,
    }
    return names, parent.form(algo), not (given.get("init.fresh") or parent.has_critic(algo.critic_name))


def repeated(from_file: dict[str, Any], typed: dict[str, Any], home: Path) -> dict[str, Any]:
    """The settings of a file in the folder `home`, naming the weights that its run began with, unless `typed` does."""
    if not from_file.get("init.checksum"):
        return from_file
    if typed.keys() & {"init.run", "init.checkpoint"}:
        return syntax.without(from_file, "init.checkpoint", "init.checksum")
    checkpoint = str(from_file.get("init.checkpoint", "last"))
    parent = Parent.find(str(from_file.get("init.run")), checkpoint, from_file["init.checksum"], home)
    is_copy = parent.folder.path == (home / PARENT).resolve()
    return from_file | ({"init.run": str(parent.folder.path), "init.checkpoint": str(parent.step)} if is_copy else {})


def as_stored(given: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """The stored `init.*` settings, if those of a repeated command mean the same weights."""
    if not (given.get("init.run") and saved.get("init.run")):
        return {}
    checkpoint = str(given.get("init.checkpoint", "last"))
    same_place = Path(given["init.run"]).expanduser().resolve() == Path(saved["init.run"]).resolve()
    same = same_place and checkpoint in (saved["init.checkpoint"], "last")
    with contextlib.suppress(UsageError):  # Both runs may have been moved, or only the copy may be left.
        same = same or Parent.read(given["init.run"], checkpoint).checksum == saved["init.checksum"]
    return {key: saved[key] for key in saved if key.startswith("init.")} if same else {}


def _of_any_team(key: str) -> str:
    return rosters.split(key)[1] if key.startswith("teams.") else key


def _is_code(value: Any) -> bool:
    return isinstance(value, str) and imports.is_reference(value)
