"""How episodes of Python environments end: the suites' own time limits, and wrappers that reset."""

import dm_env
import gymnasium
import pytest
from gymnasium import wrappers
from habits import Control, Shows, Team, play
from pettingzoo.utils import wrappers as zoo

import shoal
from shoal.envs import registry


class Forwarding(dm_env.Environment):
    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    observation_spec = property(lambda self: self._env.observation_spec)
    action_spec = property(lambda self: self._env.action_spec)

    def reset(self):
        return self._env.reset()

    def step(self, action):
        return self._env.step(action)


LIMITED = {
    "nested limits": (lambda: wrappers.TimeLimit(wrappers.TimeLimit(Shows(), 20), 6), 6),
    "repeated actions": (lambda: wrappers.MaxAndSkipObservation(wrappers.TimeLimit(Shows(), 20), 4), 5),
    "skipped cycles": (lambda: zoo.FrameSkipParallelV1(Team(12, a=Shows()), 3), 4),
    "dm_control": (lambda seed=0: Forwarding(Control(limit=6.5)), 7),
}


@pytest.mark.parametrize("name", LIMITED)
def test_a_suites_limit_is_found_and_replaced(name):
    factory, own = LIMITED[name]
    assert shoal.make_env(factory).spec.time_limit == own
    for asked in (None, own, 3, 30):
        steps = play(shoal.make_env(factory, time_limit=asked))
        assert (len(steps), steps[-1].truncated) == (asked or own, True)


def test_atari_has_its_own_limit():
    assert shoal.make_env("gymnasium/ALE/Pong-v5").spec.time_limit == 27_000
    for asked, length in ((None, 10), (25, 25)):
        steps = play(shoal.make_env("gymnasium/ALE/Pong-v5", max_num_frames_per_episode=40, time_limit=asked))
        assert (len(steps), steps[-1].truncated) == (length, True)


def test_minigrids_limit_sets_its_reward():
    for asked, limit in ((None, 100), (100, 100), (300, 300)):
        env = shoal.make_env("gymnasium/MiniGrid-Empty-5x5-v0", time_limit=asked)
        assert env.spec.time_limit == len(play(env)) == limit
        env.reset(0)
        last = [env.step([action]) for action in (2, 2, 1, 2, 2)][-1]
        assert last.terminated and last.reward[0] == pytest.approx(1 - 0.9 * 5 / limit)


def test_babyai_keeps_each_missions_limit_when_its_own_is_passed_back():
    task, maze = "BabyAI-GoToSeqS5R2-v0", 5 * 5 * 2 * 2
    assert shoal.make_env(f"gymnasium/{task}").spec.time_limit == 4 * maze
    env, native, limits = shoal.make_env(f"gymnasium/{task}", time_limit=4 * maze), gymnasium.make(task), set()
    for seed in range(6):
        env.reset(seed), native.reset(seed=seed)
        assert env.inner.env.unwrapped.max_steps == native.unwrapped.max_steps
        limits.add(native.unwrapped.max_steps)
    assert len(limits) > 1


def test_a_limit_inside_a_pettingzoo_game_is_found_and_replaced():
    task = "pettingzoo/pettingzoo.sisl.pursuit_v6"
    assert shoal.make_env(task).spec.time_limit == 500
    assert len(play(shoal.make_env(task, max_cycles=3, time_limit=6))) == 6


def test_a_run_of_format_1_keeps_its_limit():
    assert registry.make(LIMITED["nested limits"][0], {}, format_1=True).spec.time_limit == 20
    assert registry.make(LIMITED["dm_control"][0], {}, format_1=True).spec.time_limit == 1000


class Restarts(gymnasium.Wrapper):
    def step(self, action):
        seen, reward, terminated, truncated, info = self.env.step(action)
        return self.env.reset()[0] if truncated else seen, reward, terminated, truncated, info


class RestartsTeam(zoo.BaseParallelWrapper):
    def step(self, actions):
        seen, *rest = self.env.step(actions)
        return seen if self.env.agents else self.env.reset()[0], *rest


class RestartsControl(Forwarding):
    def step(self, action):
        step = self._env.step(action)
        return self._env.reset() if step.last() else step


def test_gymnasiums_autoreset_keeps_the_final_observation():
    env = shoal.make_env(lambda: wrappers.Autoreset(Shows(length=3)))
    for _ in range(2):
        assert [(step.observation.item(), step.truncated) for step in play(env)] == [(1, 0), (2, 0), (3, 1)]


@pytest.mark.parametrize(
    ("factory", "name"),
    [
        (lambda: wrappers.OrderEnforcing(Restarts(Shows(length=3))), "Restarts resets"),
        (lambda: RestartsTeam(Team(a=Shows())), "RestartsTeam"),
        (lambda: RestartsControl(Control(limit=3)), "RestartsControl"),
        (lambda: zoo.MultiEpisodeParallelEnv(Team(a=Shows()), 2), "MultiEpisodeParallelEnv"),
    ],
)
def test_a_wrapper_that_hides_an_ending_is_refused_by_name(factory, name):
    with pytest.raises(shoal.UsageError, match=name):
        play(shoal.make_env(factory))
