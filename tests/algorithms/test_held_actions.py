"""`algo.hold`: random actions that last."""

import itertools

import jax
import numpy as np
import pytest
from support import Rig, toy

from shoal import ops
from shoal.storage import migrations


def run_lengths(values):
    return [len(list(run)) for column in np.asarray(values).T for _, run in itertools.groupby(column)]


@pytest.mark.parametrize("longest", [1, 2, 5])
def test_a_draw_is_kept_for_k_turns_with_the_stated_chance(longest):
    def turn(held, key):
        held = held.advanced(key, longest)
        return held, held.seed

    seeds = jax.lax.scan(turn, ops.HeldDraws.empty(16), jax.random.split(jax.random.PRNGKey(0), 2000))[1]
    counts, k = np.bincount(run_lengths(seeds))[1:], np.arange(1, longest + 1)
    chances = 1 / (k * (k + 1))
    np.testing.assert_allclose(counts / counts.sum(), chances / chances.sum(), atol=0.01)


@pytest.mark.parametrize(
    ("algorithm", "settings", "share"),
    [("td3", "env.continuous=true", 0.77), ("dqn", "algo.epsilon_min=1", 0.77 + 0.23 / 2)],
)
def test_a_random_action_lasts_and_differs_between_environments(algorithm, settings, share):
    """Holds of up to 100 last 4.24 steps on average, so 23% of the steps begin one."""
    rig = Rig(algorithm, toy("Constant"), f"{settings} num_envs=64 algo.hold=100 algo.buffer_size=3000 net.hidden=[4]")

    def turn(state, _):
        state, behaviour, key = rig.cycle.ask(state)
        environments, steps = rig.collector.steps(state.environments, behaviour, key, 1)
        return state._replace(environments=environments, iteration=state.iteration + 1), steps.action.ravel()

    actions = np.asarray(jax.jit(lambda state: jax.lax.scan(turn, state, length=600)[1])(rig.state))[200:]
    assert (actions[1:] == actions[:-1]).mean() == pytest.approx(share, abs=0.025)
    assert (actions[:, 1:] == actions[:, :-1]).mean() < 0.55


def test_only_stored_runs_with_replay_are_given_the_setting():
    evolution = {"algorithm": "es", "algo.warmup_steps": 100}
    assert "algo.hold" not in migrations.implied_settings(2, evolution)
    assert migrations.implied_settings(2, evolution | {"algo.buffer_size": 100})["algo.hold"] == 1
