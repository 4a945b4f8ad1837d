"""Python environments that step while the learner works, or in two halves."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_run, lines, toy, train

import shoal
from shoal.training.playing.host_stream import Stream


class Echo(gymnasium.Env):
    """Pays the action. Its episodes have random lengths, and it shows the time."""

    observation_space = gymnasium.spaces.Box(0, 99, (1,))
    action_space = gymnasium.spaces.Box(0, 99, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), float(action[0]), self.np_random.random() < 0.3, False, {}


class Announcer:
    def initial_carry(self):
        return {"time": jnp.zeros(1)}

    def act(self, weights, carry, timestep, key, control):
        return {"time": carry["time"] + 1}, weights["version"].reshape(1, 1), {}


class Versions(shoal.Algorithm):
    """Its action is the number of updates that its weights have had."""

    tolerates_lag = True

    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.policy, self.rollout = Announcer(), shoal.Steps(8)

    def init_weights(self, key):
        return {"version": jnp.zeros(())}

    def init(self, weights, key):
        return weights

    def ask(self, state, clock):
        return state, shoal.Behaviour(state)

    def tell(self, state, behaviour, steps, clock):
        metrics = {f"step_{time}": steps.after.reward[time].mean() for time in range(8)}
        seen, remembered = steps.before.observation[..., 0, 0], steps.carry["time"][..., 0]
        wrong = (seen != remembered) | (steps.first != (seen == 0)) | (steps.after.observation[..., 0, 0] != seen + 1)
        return jax.tree.map(lambda version: version + 1, state), metrics | {"wrong": wrong.sum()}

    def policies(self, state):
        return {"policy": state}


class Strict(Versions):
    tolerates_lag = False


class Replaying(Versions):
    replays = True


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings", "stale"),
    [
        (Versions, "", 2),
        (Versions, "overlap=false", 0),
        (Strict, "", 0),
        (Replaying, "", 0),
        (Replaying, "overlap=true", 2),
    ],
)
def test_only_the_first_quarter_of_a_rollout_is_played_by_the_last_behaviour(algorithm, settings, stale, tmp_path):
    run = train(algorithm, Echo, f"num_envs=3 steps=96 eval.every=24 eval.episodes=1 {settings}", tmp_path).path
    versions = [[line[f"train/step_{time}"] for time in range(8)] for line in lines(run)]
    assert versions == [[0] * 8] + [[now - 1] * stale + [now] * (8 - stale) for now in (1, 2, 3)]
    assert not any(line["train/wrong"] for line in lines(run))


@pytest.mark.parametrize(
    ("algorithm", "env", "message"), [("es", Echo, "tolerates_lag"), ("ppo", toy("Counter"), "a JAX environment")]
)
def test_an_overlap_that_cannot_be_had_is_refused(algorithm, env, message, tmp_path):
    with pytest.raises(shoal.UsageError, match=message):
        train(algorithm, env, "overlap=true", tmp_path / "run")


@pytest.mark.slow
def test_neither_halves_nor_evaluations_change_a_number(tmp_path, monkeypatch):
    settings = "num_envs=5 algo.rollout_length=8 net.hidden=[4] net.core_size=4 algo.minibatches=1 steps=200"
    env, halved, in_halves = f"{__file__}:Echo", [], Stream._in_halves
    monkeypatch.setattr(Stream, "_halves_pay", lambda self: self._may_halve and len(self._waiting_over_acting) > 2)
    monkeypatch.setattr(Stream, "_in_halves", lambda *arguments: halved.append(1) or in_halves(*arguments))
    alone = train("rec_ppo", env, f"{settings} eval.every=200", tmp_path / "alone").path
    assert not halved
    assert_same_run(alone, train("rec_ppo", env, f"{settings} eval.every=200 workers=2", tmp_path / "workers").path)
    assert halved
    often = train("rec_ppo", env, f"{settings} eval.every=40", tmp_path / "often").path
    jax.tree.map(np.testing.assert_array_equal, shoal.load(alone).params, shoal.load(often).params)


def test_a_subclass_that_changes_what_is_played_or_learnt_must_vouch_for_the_lag_itself():
    class Skills(shoal.PPO):
        def ask(self, state, clock):
            return super().ask(state, clock)

    built_in = (getattr(shoal.algorithms, name) for name in ("PPO", "MAT", "SAC", "HASAC", "TD3", "DQN", "R2D2"))
    assert all(kind.tolerates_lag for kind in built_in) and not Skills.tolerates_lag
