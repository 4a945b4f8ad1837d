"""Gymnasium's vector environments, in each of their ways of resetting, and EnvPool's."""

import contextlib
import os
import signal

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from support import QUIET, TESTS, lines, start, train, wait_until

import shoal
from shoal.contracts.layout import notice
from shoal.setup import requests
from shoal.setup.environments import collector_for
from shoal.storage.run import checkpoint_steps


class Ladder(gymnasium.Env):
    """Shows the time and how long it will last, and pays the time. An odd length ends in a truncation."""

    observation_space = gymnasium.spaces.Dict(
        {"time": gymnasium.spaces.Box(0, 9, (1,)), "length": gymnasium.spaces.Box(0, 9, (1,))}
    )
    action_space = gymnasium.spaces.Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length = 0, int(self.np_random.integers(1, 6))
        return self.seen(), {}

    def seen(self):
        return {"time": np.float32([self.time]), "length": np.float32([self.length])}

    def action_masks(self):
        return np.arange(3) == self.time % 3

    def step(self, action):
        assert action == self.time % 3 + 1
        self.time += 1
        over = self.time == self.length
        return self.seen(), self.time, over and not self.length % 2, over and bool(self.length % 2), {"top": self.time}


class Legal:
    def initial_carry(self):
        return {}

    def act(self, weights, carry, timestep, key, control):
        return carry, timestep.action_mask.argmax(-1), {}


def collected(source, count, length, **settings):
    with contextlib.closing(shoal.make_env(source, **settings)) as env:
        config = requests.request({f"env.{key}": value for key, value in settings.items()}).config
        with contextlib.closing(collector_for(env, source, config, Legal())) as collector:
            collector.restart(count)
            return collector.steps(None, shoal.Behaviour({}), jnp.uint32([0, 1]), length)[1]


@pytest.mark.parametrize("limit", [9, 3])
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["plain", "wrapped", pytest.param("processes", marks=pytest.mark.slow)])
def test_no_reset_is_taken_for_a_step_and_every_ending_keeps_its_observation(kind, mode, limit, capsys):
    sizes = []

    def factory(num_envs):
        sizes.append(num_envs)
        made = (AsyncVectorEnv if kind == "processes" else SyncVectorEnv)([Ladder] * num_envs, autoreset_mode=mode)
        return gymnasium.vector.VectorWrapper(made) if kind == "wrapped" else made

    notice.cache_clear()
    steps = collected(factory, 4, 30, time_limit=limit)
    time, length = (steps.before.observation[name][..., 0, 0] for name in ("time", "length"))
    np.testing.assert_array_equal(steps.after.observation["time"][..., 0, 0], time + 1)
    np.testing.assert_array_equal(steps.after.observation["length"][..., 0, 0], length)
    np.testing.assert_array_equal(steps.after.reward[..., 0], time + 1)
    np.testing.assert_array_equal(steps.after.terminated, (time + 1 == length) & (length % 2 == 0))
    np.testing.assert_array_equal(steps.after.done, time + 1 == np.minimum(length, limit))
    np.testing.assert_array_equal(time[1:], np.where(steps.after.done, 0, time + 1)[:-1])
    np.testing.assert_array_equal(steps.first, time == 0)
    assert len({tuple(column) for column in length.T}) == 4
    one_by_one = kind == "wrapped" and mode == AutoresetMode.NEXT_STEP
    assert max(sizes) == (1 if one_by_one else 4) and ("That is slower" in capsys.readouterr().err) == one_by_one


def test_one_that_resets_every_row_when_asked_for_one_is_caught():
    class Deaf(SyncVectorEnv):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)

    with pytest.raises(shoal.TrainingError, match="reset_mask"):
        collected(lambda num_envs: Deaf([Ladder] * num_envs, autoreset_mode=AutoresetMode.DISABLED), 4, 30)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: SyncVectorEnv([Ladder]), "must take `num_envs`"),
        (lambda num_envs: SyncVectorEnv([Ladder] * 2), "num_envs=1, but made 2"),
    ],
)
def test_a_factory_must_leave_the_number_to_shoal(factory, message):
    with pytest.raises(shoal.UsageError, match=message):
        shoal.make_env(factory)


def test_a_factory_of_a_single_environment_keeps_its_own_num_envs():
    given = []
    shoal.make_env(lambda num_envs=5: given.append(num_envs) or Ladder())
    assert given == [5]


def test_envpool_has_the_same_steps_as_by_itself():
    import envpool

    native, env = envpool.make_gymnasium("CartPole-v1", num_envs=1, seed=7), shoal.make_env("envpool/CartPole-v1")
    np.testing.assert_array_equal(env.reset(7).observation, native.reset()[0])
    for _ in range(5):
        np.testing.assert_array_equal(env.step(np.array([1])).observation, native.step(np.array([1]))[0])
    assert env.spec.time_limit == 500
    steps = collected("envpool/CartPole-v1", 3, 40)  # Always pushed left, the pole falls within a dozen steps.
    assert (steps.after.reward == 1).all() and (steps.after.terminated.sum(0) >= 3).all()
    np.testing.assert_array_equal(steps.after.terminated, np.abs(steps.after.observation[..., 0, 2]) > 12 * np.pi / 180)
    assert np.abs(steps.before.observation[steps.first]).max() <= 0.05
    with pytest.raises(shoal.UsageError, match="Did you mean 'CartPole-v1'"):
        shoal.make_env("envpool/Cartpole-v1")


def poles(num_envs=8):
    return gymnasium.make_vec("CartPole-v1", num_envs, vectorization_mode="sync")


@pytest.mark.slow
@pytest.mark.parametrize("env", ["envpool/CartPole-v1", f"{__file__}:poles"])
@pytest.mark.parametrize(("algorithm", "settings"), [("ppo", "num_envs=4"), ("openes", "algo.population=4")])
def test_a_run_repeats_and_its_evaluation_agrees_with_its_log(algorithm, settings, env, tmp_path):
    settings += " net.hidden=[4] steps=512 eval.every=256 eval.episodes=3"
    first, second = (train(algorithm, env, settings, tmp_path / name).path for name in "ab")
    assert lines(first) == lines(second)
    assert shoal.evaluate(first)["return"] == lines(first)[-1]["eval/return"]


def poles_in_processes(num_envs):
    return gymnasium.make_vec("CartPole-v1", num_envs, vectorization_mode="async")


@pytest.mark.slow
def test_ctrl_c_saves_a_run_whose_vector_environment_has_processes(tmp_path):
    settings = f"{QUIET} num_envs=2 net.hidden=[4] steps=1e9 eval.every=1e9 eval.episodes=1".split()
    paths = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    options = {"start_new_session": True, "env": os.environ | {"PYTHONPATH": paths}}
    process = start("train", "ppo", f"{__file__}:poles_in_processes", *settings, "--out", tmp_path / "run", **options)
    wait_until((tmp_path / "run/checkpoints/0").exists, process)
    os.killpg(process.pid, signal.SIGINT)
    _, messages = process.communicate(timeout=120)
    assert process.returncode == 130 and checkpoint_steps(tmp_path / "run"), messages


class Counters(gymnasium.vector.VectorEnv):
    """Its episodes last one step, and it resets in that step."""

    single_observation_space, single_action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, num_envs, fault=None):
        self.num_envs, self.fault = num_envs, fault
        self.metadata = {} if fault == "silent" else {"autoreset_mode": AutoresetMode.SAME_STEP}

    def reset(self, *, seed=None, options=None):
        return np.zeros((self.num_envs, 1), np.float32), {}

    def step(self, actions):
        start, ended = self.reset()[0], np.ones(self.num_envs, bool)
        info = {"forgetful": {}, "aliased": {"final_obs": start}}.get(self.fault, {"final_obs": start + 1})
        return start, 1.0 if self.fault == "scalar" else 1.0 * ended, ~ended, ended, info


@pytest.mark.parametrize(
    ("fault", "message"),
    [("silent", "autoreset_mode"), ("forgetful", "gives no info"), ("aliased", "overwritten"), ("scalar", "the shape")],
)
def test_one_that_would_lose_a_last_observation_or_a_reward_is_refused(fault, message):
    assert (collected(Counters, 2, 3).after.observation == 1).all()
    with pytest.raises((shoal.UsageError, shoal.TrainingError), match=message):
        collected(Counters, 2, 3, fault=fault)
