import contextlib

import numpy as np
import pytest
import xarray
from gymnasium import spaces
from pettingzoo import AECEnv
from pettingzoo.classic import rps_v2
from support import train

import shoal


class LastStanding(AECEnv):
    """Three players in turn. Action 1 leaves the game at a cost of 1, and pays each of the others 0.5."""

    metadata = {"name": "last_standing"}
    possible_agents = ["ann", "b.b", 3]

    def observation_space(self, agent):
        return spaces.Discrete(4)

    def action_space(self, agent):
        return spaces.Discrete(2, start=5)

    def observe(self, agent):
        return len(self.agents)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "ann"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        leaves = action == 6
        self.rewards = {each: leaves * (-1 if each == agent else 0.5) for each in self.agents}
        self.terminations = {each: leaves and (each == agent or len(self.agents) == 2) for each in self.agents}
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        self._deads_step_first()


def test_a_player_who_is_out_is_paid_once_and_then_skipped():
    with contextlib.closing(shoal.make_env(LastStanding)) as env:
        assert env.spec.turns and env.spec.teams == {"ann": (0,), "b_b": (1,), "3": (2,)}
        steps = [env.reset(0), *(env.step(np.full(3, action)) for action in (0, 1, 0, 0, 1))]
    assert [step.acting.argmax() for step in steps[:5]] == [0, 1, 2, 0, 2]
    assert [step.reward.tolist() for step in steps[2:]] == [[0.5, -1, 0.5], [0] * 3, [0] * 3, [0.5, 0, -1]]
    assert steps[2].observation[2].argmax() == 2, "the next player sees the game without the one who has left"
    assert steps[3].alive.tolist() == [True, False, True]
    assert [bool(step.terminated) for step in steps] == [False] * 5 + [True]


@pytest.mark.slow
def test_a_classic_game_trains_and_its_recording_says_whose_turn_it_was(tmp_path):
    settings = "steps=1 num_envs=4 eval.episodes=2 teams.player_2.policy=random algo.rollout_length=16"
    result = train("ppo", "pettingzoo/pettingzoo.classic.tictactoe_v3", settings, tmp_path / "run")
    with xarray.open_dataset(shoal.record(result.path, tmp_path / "a.h5", episodes=2)) as data:
        assert data.acting[0, :5].values.tolist() == [[1, 0], [0, 1], [1, 0], [0, 1], [1, 0]]
    shoal.inspect(tmp_path / "a.h5", tmp_path / "a.html")


@pytest.mark.parametrize(("settings", "moves"), [({}, 30), ({"env.time_limit": 41}, 41), ({"env.time_limit": 5}, 5)])
def test_a_limit_in_cycles_allows_a_move_to_each_player(settings, moves):
    with contextlib.closing(shoal.make_env(rps_v2.env, settings)) as env:
        env.reset(0)
        ends = [bool(env.step(np.zeros(2, int)).done) for _ in range(moves)]
    assert env.spec.time_limit == moves and ends == [False] * (moves - 1) + [True]
