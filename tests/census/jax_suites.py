"""Each JAX suite's tasks, stepped through shoal and through the suite's own API with the same keys and actions."""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from census.references import REFERENCES

import shoal
from shoal.training.programs.cache import enable_cache
from shoal.training.programs.compiling import Program


def ids(suites=tuple(REFERENCES)):
    with contextlib.redirect_stdout(sys.stderr):
        return [f"{suite}/{task}" for suite in suites for task in REFERENCES[suite].tasks()]


def compare(name, **options):
    """Returns shoal's episodes. `options` go to both sides, and so must be the suite's own."""
    suite, _, task = name.partition("/")
    enable_cache()
    with offline(suite):
        try:
            env = shoal.make_env(name, options)
        except shoal.UsageError as error:
            if str(error).startswith("Cannot make"):  # An exception that nothing expected: is it the suite's own?
                _fail_alone(REFERENCES[suite], task, options)
                raise AssertionError(f"the suite runs it, but shoal says: {error}") from error
            raise
        reference = REFERENCES[suite](task, options)
    spec = env.spec
    assert (spec.num_agents, spec.time_limit) == (len(reference.agents), reference.limit or 1000), (
        f"{spec.num_agents} agents for {spec.time_limit} steps, not {len(reference.agents)} for {reference.limit}"
    )
    assert env.limit_is_default == (reference.limit is None), "who set the time limit differs"
    assert reference.agents[0] is None or spec.layout.agents == reference.agents, "the agents' names differ"
    _same_actions(spec, reference)
    reset, step = Program(env.reset), Program(env.step)
    episodes = [_play(spec, reset, step, reference, seed) for seed in range(reference.episodes)]
    _bytes_are_in_scale(spec, episodes)
    return episodes


@contextlib.contextmanager
def offline(suite):
    """What is not on this machine already counts as a download that failed."""
    failure = OSError("the census downloads nothing")
    with contextlib.ExitStack() as stack:
        if suite == "gymnax":
            stack.enter_context(mock.patch("gymnax.utils.load_mnist.urlretrieve", side_effect=failure))
        if suite == "jumanji":
            stack.enter_context(mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
        if suite == "playground":
            import mujoco_playground

            if not (Path(mujoco_playground.__file__).parent / "external_deps" / "mujoco_menagerie").exists():
                for family in (mujoco_playground.locomotion, mujoco_playground.manipulation):
                    stack.enter_context(mock.patch.object(family, "load", side_effect=failure))
        yield


def _fail_alone(kind, task, options):
    try:
        reference, key = kind(task, options), np.zeros(2, np.uint32)
        reference.reset(key)
        lowest = [
            np.float32(own[0]) if np.ndim(own) == 2 else np.zeros_like(own, np.int32) for own in reference.actions
        ]
        reference.step(np.array(lowest), key)
    except Exception as error:
        raise shoal.UsageError(f"The suite itself fails, with {type(error).__name__}: {error}") from error


def _play(spec, reset, step, reference, seed):
    rng = np.random.default_rng(seed)
    keys = np.asarray(jax.random.split(jax.random.PRNGKey(seed), spec.time_limit + 1))
    (state, ours), theirs = reset(keys[0]), reference.reset(keys[0])
    state, start = reference.skip_ahead(state)
    episode = [jax.device_get(ours)]
    _same_step(episode[-1], theirs, reference.tolerance, "the reset")
    for time in range(start + 1, spec.time_limit + 1):
        mask = episode[-1].action_mask
        if isinstance(spec.action, shoal.Box):
            action = spec.action.from_unit(rng.uniform(-1, 1, mask.shape)).astype(np.float32)
        else:
            action = (rng.random(mask.shape) + mask).argmax(-1).astype(np.int32)
        action = reference.steer(action, seed)
        theirs = reference.step(action, keys[time])
        state, ours = step(state, action, reference.inner_key(keys[time]))
        episode.append(jax.device_get(ours))
        if time == spec.time_limit and reference.limit is None and not theirs.terminated:
            theirs = theirs._replace(truncated=True)
        _same_step(episode[-1], theirs, reference.tolerance, f"step {time}")
        if episode[-1].done:
            break
    assert episode[-1].done, "the episode outlasts its time limit"
    return episode


def _same_step(ours, theirs, tolerance, where):
    def same(what, found, expected):
        found, expected = np.ravel(found).astype(float), np.ravel(expected).astype(float)
        assert found.shape == expected.shape, f"{what} at {where} has {found.size} values, not {expected.size}"
        assert np.allclose(found, expected, tolerance, tolerance), (
            f"{what} at {where} differs by {np.abs(found - expected).max():.3g}"
        )

    def padded(values, size):
        return np.pad(np.ravel(values), (0, max(0, size - np.size(values))))

    same("the kind of ending", [ours.terminated, ours.truncated], [theirs.terminated, theirs.truncated])
    same("the reward", ours.reward, np.broadcast_to(theirs.reward, ours.reward.shape))
    assert (ours.acting is None) == (theirs.acting is None), "only one side has turns"
    if theirs.acting is not None:
        same("whose turn it is", ours.acting, theirs.acting)
    for agent, expected in enumerate(theirs.observations):
        if expected is None:
            continue
        found = np.concatenate([leaf[agent].ravel() for leaf in jax.tree.leaves(ours.observation)])
        expected = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(expected)])
        same(f"agent {agent}'s observation", found, padded(expected, found.size))
        mask = ours.action_mask[agent]
        assert mask.any(-1).all(), f"agent {agent} has no legal action at {where}"
        if theirs.masks is not None and np.any(theirs.masks[agent]):
            same(f"agent {agent}'s mask", mask, padded(theirs.masks[agent], mask.size) > 0)
    if not ours.done:
        same("who is alive", ours.alive, np.broadcast_to(theirs.alive, ours.alive.shape))
    assert (ours.global_state is None) == (theirs.global_state is None), "only one side has a global state"
    if theirs.global_state is not None:
        same("the global state", ours.global_state, theirs.global_state)
    for key, value in theirs.info.items():
        assert key in ours.info, f"the info lacks {key}"
        same(f"info's {key}", ours.info[key], value)


def _same_actions(spec, reference):
    """Each agent's choices, as sizes, or its bounds, as a pair."""
    for agent, expected in enumerate(reference.actions):
        if isinstance(spec.action, shoal.Box):
            real = spec.full_mask[agent]
            found = [np.asarray(bound)[agent][real] for bound in (spec.action.low, spec.action.high)]
        else:
            found = spec.full_mask[agent].sum(-1)
        assert np.size(found) == np.size(expected) and np.allclose(np.ravel(found), np.ravel(expected)), (
            f"agent {agent}'s actions are {found}, not {expected}"
        )


def _bytes_are_in_scale(spec, episodes):
    seen = [jax.tree.leaves(timestep.observation) for episode in episodes for timestep in episode]
    for leaf, values in zip(jax.tree.leaves(spec.observation), zip(*seen, strict=True), strict=True):
        largest = np.max(values)
        assert leaf.dtype != "uint8" or largest >= leaf.byte_scale / 4, (
            f"bytes of at most {largest} are divided by {leaf.byte_scale}"
        )
