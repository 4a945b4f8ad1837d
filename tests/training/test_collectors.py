import jax
import numpy as np
import pytest
from support import TRIVIAL, Rig, toy

from shoal.training import keys
from shoal.training.cycle import wide
from shoal.training.machine.placement import Placement
from shoal.training.playing.evaluation import Evaluator

SMALL = "net.hidden=[4] num_envs=8 algo.rollout_length=12 algo.minibatches=1 algo.epochs=1"


@pytest.mark.slow
def test_the_final_observation_is_kept_with_normalisation_on():
    rig = Rig("ppo", toy("Counter"), f"{SMALL} algo.normalise_observations=true")
    rig.iterate()
    _, rollout = rig.collect()
    assert rollout.before.observation[:6, 0, 0, 0].tolist() == [0, 1, 2, 0, 1, 2]
    assert rollout.after.observation[:6, 0, 0, 0].tolist() == [1, 2, 3, 1, 2, 3]
    assert rollout.first[:6, 0].tolist() == [True, False, False] * 2


@pytest.mark.slow
@pytest.mark.parametrize("lengths", ["env.length=1", "env.length=1 env.other=5"])
def test_every_episode_has_a_start_of_its_own(lengths):
    _, rollout = Rig("ppo", toy("Counter"), f"{SMALL} {lengths}").collect()
    starts = np.asarray(rollout.before.observation[..., 0, 1][rollout.first])
    assert len(set(starts)) == len(starts) > 24


def test_evaluation_does_not_favour_short_episodes():
    rig = Rig(TRIVIAL, toy("Counter"), "env.length=1 env.other=100")
    seeds = keys.episode_seeds(0, 200)
    short = np.array([jax.random.uniform(keys.for_reset(key)) < 0.5 for key in keys.from_seeds(seeds)])
    half_and_half = np.concatenate([seeds[short][:35], seeds[~short][:35]])
    scores = Evaluator(rig.collector, greedy=True).scores(rig.algorithm.policies(rig.learner)["policy"], half_and_half)
    assert scores["length"].mean() == scores["return"].mean() == 50.5


@pytest.mark.slow
def test_devices_and_seeds_draw_different_actions_and_devices_change_no_episode():
    rig = Rig("ppo", toy("Counter"), f"{SMALL} env.continuous=true")

    def actions(placement, states):
        def collect(state):
            state, behaviour, key = rig.cycle.ask(state)
            taken = rig.collector.steps(state.environments, behaviour, key, 12)[1].action
            return state._replace(episode_totals=type(state.episode_totals)(taken.swapaxes(0, 1))), ()

        return [
            state.episode_totals.value
            for state in placement.fetch(jax.jit(placement.everywhere(collect))(placement.put(states))[0])
        ]

    seeds = actions(
        Placement(2, 2), [rig.state, jax.jit(rig.cycle.init)(keys.base_keys(1), {}, rig.state.coefficients)]
    )
    assert len(np.unique(seeds)) == np.size(seeds) == 2 * 8 * 12
    np.testing.assert_allclose(actions(Placement(4, 1), [rig.state])[0], seeds[0], atol=1e-5)


def test_the_step_counter_passes_two_to_the_31_and_32():
    rig = Rig(TRIVIAL, toy("Counter"), "num_envs=24")  # 96 steps in an iteration.
    chunk = jax.jit(rig.cycle.chunk)
    for limit in (2**31, 2**32):
        state, (count, _) = chunk(rig.state._replace(step=wide(limit - 100)), wide(limit + 100), 99)
        assert count == 3
        assert state.step.tolist() == wide(limit - 100 + 3 * 96).tolist()


def test_reported_steps_and_returns_are_the_real_ones():
    report = Rig(TRIVIAL, toy("Counter"), "num_envs=5 env.agents=3 env.reward=2").iterate(3)
    assert report.steps == 20
    assert report.metrics["return"] == (10 * 6, 10), "each environment ends an episode at its steps 9 and 12"
    assert report.metrics["length"] == (10 * 3, 10)
