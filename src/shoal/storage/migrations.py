"""What a run folder or a checkpoint of an earlier format means in today's terms."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from shoal.contracts.types import Tree
from shoal.support import imports

_PPO_BEFORE_FORMAT_3 = {"algo.renew_scale": False, "algo.limit_bootstrap": False, "algo.adapt_to_bounds": False}


def implied_settings(version: int, stored: dict[str, Any]) -> dict[str, Any]:
    """The settings that came after this format, at the values that keep the behaviour of a run with `stored`."""
    implied: dict[str, Any] = {"algo.transform": None} if "algo.gae_lambda" in stored and not _is_users(stored) else {}
    implied |= {"overlap": False} if "workers" in stored else {}
    if {"algo.tau", "algo.rollout_length"} <= stored.keys() and not _is_users(stored):
        implied |= {"algo.side_by_side": False}
    if "algo.priority_exponent" in stored and not _is_users(stored):
        implied |= {"algo.mixer": "none", "algo.duelling": True, "algo.double_q": True, "algo.lr_decay": False}
    convolving = [net for net in ("net", "critic") if stored.get(f"{net}.encoder") == "cnn"]
    implied |= {f"{net}.channel_norm": False for net in convolving}
    if version < 3:
        implied |= _of_format_3(stored) | _of_ppo(stored)
    if version < 2:
        implied |= {"conventions": 1, "eval.info": [], "non_finite": "stop"}
        implied |= {"preset": None} | ({} if _is_users(stored) else _optimiser(stored) | _learner(stored))
        implied |= {"algo.activity_penalty": None} if "algo.gamma" in stored and not _is_users(stored) else {}
        implied |= {"matmul_precision": "default", "deterministic_kernels": False}
        implied |= {f"{net}.image_axis": 0 for net in convolving}
    return implied


def _of_format_3(stored: dict[str, Any]) -> dict[str, Any]:
    """The settings that came with format 3. A family is known by keys of its own, even in a user's subclass."""
    implied: dict[str, Any] = {"eval.true_scores": False, "eval.stop_at": None, "sized_for": "none"}
    implied |= {"frame_stack": [], "data.path": None} if "checkpoint.replay" in stored else {}
    implied |= {f"{net}.inputs": [] for net in ("net", "critic") if f"{net}.hidden" in stored}
    if stored.get("init.run") and ("algo.gae_lambda" in stored or {"algo.tau", "algo.warmup_steps"} <= stored.keys()):
        implied |= {"init.critic_warmup": 0}
    implied |= {"privileged_critic": False} if "algo.centralised" in stored else {}
    if {"algo.buffer_size", "algo.warmup_steps"} <= stored.keys():
        implied |= {"algo.hindsight": 0.0, "algo.hold": 1}
    implied |= {"eval.every_episodes": None} if "episodes" in stored else {}
    implied |= {"init.checksum": None, "init.fresh": []} if stored.get("init.run") else {}
    if {"algo.member_noise", "algo.warmup_generations"} <= stored.keys() and stored.get("algo.lr_decay"):
        implied |= {"algo.decay_episodes": 0}
    if {"algo.previous_action_reward", "algo.epsilon_min"} <= stored.keys():
        implied |= {"algo.cut_margin": None}
    return implied


def implied_reading(version: int, observation: Tree) -> dict[str, Any]:
    """How an earlier format read its environment. `observation` is what the run's policy saw."""
    if version >= 3:
        return {}
    saw_privileged = isinstance(observation, dict) and any(key.startswith("privileged") for key in observation)
    waived = ["mask", "reset_mask", "own_step", "last_reward", "rounding", "horizon", "statistics"]
    return {
        "env.one_hot_codes": False,
        "env.hide_privileged": not saw_privileged,
        "env.waive": [*waived, "inner_reset", "unused_option"],
    }


def _of_ppo(stored: dict[str, Any]) -> dict[str, Any]:
    if not {"algo.gae_lambda", "algo.scale_returns"} <= stored.keys():
        return {}
    scales = any(value for key, value in stored.items() if key.endswith("algo.scale_returns"))
    return {key: value for key, value in _PPO_BEFORE_FORMAT_3.items() if scales or key != "algo.renew_scale"}


def without_inapplicable(settings: dict[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """Leaves out what was implied for a built-in algorithm, if this is a user's copy of it whose `fields` lack that.

    A stored run does not say whether its class was a copy or a subclass.
    """
    implied = _PPO_BEFORE_FORMAT_3 | {"algo.cut_margin": None, "algo.decay_episodes": 0, "algo.hindsight": 0.0}
    implied |= {"algo.hold": 1}
    lacking = [key for key in implied if key.removeprefix("algo.") not in fields] if _is_users(settings) else []
    return {key: value for key, value in settings.items() if not (key in lacking and value == implied[key])}


def _is_users(stored: dict[str, Any]) -> bool:
    """Whether the run's algorithm is a user's own, which may lack any setting.

    No preset reaches it, and the fields' own defaults change nothing.
    """
    return imports.is_reference(str(stored.get("algorithm")))


def _optimiser(stored: dict[str, Any]) -> dict[str, Any]:
    if "algo.lr" not in stored:
        return {}
    return {"algo.optimiser": "adamw" if "algo.strategy" in stored else "adam"}


def _learner(stored: dict[str, Any]) -> dict[str, Any]:
    if stored.get("algo.normalise_advantages") and stored.get("algo.scale_returns"):
        return {"algo.advantage_floor": 0.0}
    if "algo.tau" not in stored:
        return {}
    averaging = {"algo.actor_averaging": 0.0} if stored.get("algo.actors", 1) > 1 else {}
    return {"algo.n_step": 1, "algo.lr_decay": False, "algo.decay_steps": stored.get("steps", 0)} | averaging


def checkpoint_notes(stored: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's notes, without format 1's length of the log in bytes, which an editor can change."""
    return {name: value for name, value in stored.items() if name != "log_bytes"}


def critic_units(policies: dict[str, Any], states: list[dict[str, Any]], step: int) -> dict[str, Any]:
    """The `return_moments` beside each PPO critic among `policies`, which before format 3 only the state held.

    They come from whichever of the `states` has that very critic. Without one they are unknown, and so NaN.
    """
    critics: dict[str, dict[str, Any]] = {}
    for name, array in policies.items():
        if found := re.fullmatch(r"(.+?)\.critic\.(.+)", name):
            critics.setdefault(found[1], {})[found[2]] = array
    learners = [
        (state, name.removesuffix(".return_moments.count"))
        for state in states
        for name in state
        if name.endswith(".return_moments.count")
    ]
    units: dict[str, Any] = {}
    for policy, critic in critics.items():
        moments = dict.fromkeys(("count", "mean", "variance"), np.float32(np.nan if step else 0))
        for state, learner in learners:
            if all(np.array_equal(state.get(f"{learner}.critic.params.{name}", ()), critic[name]) for name in critic):
                moments = {part: state[f"{learner}.return_moments.{part}"] for part in moments}
                break
        units |= {f"{policy}.return_moments.{part}": value for part, value in moments.items()}
    return units


def state(version: int, arrays: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's training state, with the names that it has today.

    The old names stay too, since a user's own algorithm may have a field that only looks like one of shoal's.
    """
    renamed = {}
    if version < 2:  # Every optimiser was Adam, whose count was also the count of steps.
        for name, array in arrays.items():
            if found := re.fullmatch(r"(.+?)\.adam\.(count|(?:mu|nu)(?:\..+)?)", name):
                renamed[f"{found[1]}.optimiser.0.{found[2]}"] = array
                renamed |= {f"{found[1]}.steps": array} if found[2] == "count" else {}
    arrays = renamed | arrays
    if version < 3:
        arrays = _of_pool(arrays) | _of_replay(arrays) | arrays
    return _of_r2d2(arrays) | arrays


def _of_replay(arrays: dict[str, Any]) -> dict[str, Any]:
    """The arrays of each `ReplayBuffer`, under the names of a `Replay`. A `SequenceBuffer`'s have those already.

    Before format 3 its state was a bare ring. With images that was the `steps` beside the `frames`, and with an
    `n_step` all of that was the `rows` beside the `recent` steps. It may lie anywhere in a user's own state.
    """

    def under(old: str, new: str) -> dict[str, Any]:
        return {new + name.removeprefix(old): array for name, array in arrays.items() if name.startswith(old)}

    renamed: dict[str, Any] = {}
    for ring in (name.removesuffix(".additions") for name in arrays if name.endswith(".additions")):
        with_frames = ring.removesuffix(".steps")
        with_frames = with_frames if f"{with_frames}.frames.written" in arrays else ring
        buffer = with_frames.removesuffix(".rows")
        buffer = buffer if f"{buffer}.recent.real" in arrays else with_frames
        renamed |= under(f"{ring}.", f"{buffer}.ring.") | under(f"{ring}.rows.", f"{buffer}.ring.rows.0.")
        renamed |= under(f"{with_frames}.frames.", f"{buffer}.frames.")
    return renamed


def _of_pool(arrays: dict[str, Any]) -> dict[str, Any]:
    """Empty `return_moments` for the critics in a pool of past PPO policies, of which only the actors play."""
    units: dict[str, Any] = {}
    for name, array in arrays.items():
        if found := re.fullmatch(r"(.+\.pool\.versions\..+?)\.critic\..+", name):
            empty = np.zeros(len(array), np.float32)
            units |= {f"{found[1]}.return_moments.{part}": empty for part in ("count", "mean", "variance")}
    return units


def _of_r2d2(arrays: dict[str, Any]) -> dict[str, Any]:
    """The arrays that an old R2D2 state lacks: its one network under the name `actor`, and an unread `after.alive`."""
    renamed = {}
    for owner in (name.removesuffix(".online.steps") for name in arrays if name.endswith(".online.steps")):
        for name, array in arrays.items():
            if found := re.fullmatch(rf"({re.escape(owner)}\.(?:online|target))\.(.+)", name):
                renamed[f"{found[1]}.actor.{found[2]}"] = array
            if name == f"{owner}.replay.ring.rows.0.before.alive":
                renamed[f"{owner}.replay.ring.rows.0.after.alive"] = array
    return renamed
