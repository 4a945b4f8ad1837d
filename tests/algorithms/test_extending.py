"""Changing an algorithm without editing shoal: a copied file, a preset, an optimiser, a core, and PPO's hooks."""

import inspect
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray
from families import FAMILIES
from support import TESTS, Rig, assert_close, assert_same_run, stored, toy, train, words

import shoal
from shoal import ops
from shoal.networks import Architecture, DeterministicPolicy
from shoal.settings import catalogue, schema
from shoal.setup import requests

EXAMPLES = TESTS.parent / "examples"
SMALL = "net.hidden=[5] num_envs=4 algo.rollout_length=8 eval.episodes=2"


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_copy_of_an_algorithms_file_gives_the_built_ins_numbers(family, tmp_path):
    name, env, settings = FAMILIES[family]
    kind, settings = requests.algorithm_class(name), f"{settings} steps=300 eval.every=200"
    copy = shutil.copy(inspect.getfile(kind), tmp_path / "mine.py")
    mine = train(f"{copy}:{kind.__name__}", env, f"{settings} preset={name}", tmp_path / "mine")
    assert_same_run(mine.path, train(name, env, settings, tmp_path / "built-in").path)


@pytest.mark.parametrize("env", ["smax/3m", "brax/hopper", "jaxmarl/MPE_simple_spread_v3"])
def test_with_its_preset_a_class_has_all_of_a_built_ins_settings_and_tuned_values(env):
    for name, preset in catalogue.presets().items():
        built_in = requests.request({"algorithm": name, "environment": env})
        own = requests.request({"algorithm": preset.reference, "environment": env, "preset": name})
        assert schema.flat(own.config) == schema.flat(built_in.config) | {"algorithm": preset.reference, "preset": name}
        assert own.tuned == built_in.tuned


def test_the_penalty_example_differs_from_ppo_only_in_its_penalty():
    own = shoal.make_algorithm(f"{EXAMPLES}/penalty_ppo.py:PenaltyPPO", toy("Counter"), {"preset": "ppo"})
    ours, theirs = schema.flat(own.config), schema.flat(shoal.make_algorithm("ppo", toy("Counter")).config)
    assert {key for key in ours if ours[key] != theirs.get(key)} == {"algorithm", "preset", "algo.penalty"}


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("ppo", "preset=sac", "preset is for your own algorithm"),
        (shoal.PPO, "preset=ppoo", "Did you mean 'ppo'"),
        (shoal.PPO, "preset=masac", "preset=masac sets algo.updates, which .* does not have"),
        ("ppo", "algo.optimiser=lion", "one of adam, adamw, radam, sgd, or your own"),
        ("ppo", "algo.weight_decay=0.1", "no effect here, because algo.optimiser is adam"),
        ("r2d2", "algo.optimiser=sgd algo.adam_epsilon=0.1", "no effect here, because algo.optimiser is sgd"),
        ("es", "algo.optimiser=sgd", "the canonical strategy does not use it"),
        ("rec_ppo", "net.core=grue", "one of none, gru, lstm, rnn, or your own"),
    ],
)
def test_a_mistake_is_refused(algorithm, settings, message):
    with pytest.raises(shoal.UsageError, match=message):
        shoal.make_algorithm(algorithm, toy("Counter"), words(settings))


def uphill(rate):
    return optax.scale(rate)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "r2d2", "td3", "openes"])
def test_a_users_optimiser_is_the_one_that_steps(name):
    """Its first step is the opposite of `sgd`'s."""
    settings = {
        "ppo": "num_envs=4 algo.normalise_observations=false algo.scale_returns=false algo.epochs=1 algo.minibatches=1",
        "r2d2": "net.core=none num_envs=4 algo.warmup_steps=0 algo.burn_in=0 algo.trace=8 "
        "algo.updates_per_step=0.04 algo.buffer_size=64",
        "td3": "env.continuous=true algo.warmup_steps=0 algo.updates=1 algo.buffer_size=64",
        "openes": "algo.population=8 env.other=5",
    }[name]
    moves = []
    for optimiser in ("sgd", f"{__file__}:uphill"):
        rig = Rig(name, toy("Counter"), f"net.hidden=[3] algo.lr=0.1 algo.optimiser={optimiser} {settings}")
        before = ops.trees.flatten(rig.algorithm.policies(rig.learner))
        rig.iterate()
        moves.append(ops.trees.flatten(rig.algorithm.policies(rig.learner)) - before)
    assert abs(moves[0]).max() > 1e-3
    assert_close(moves[0], -moves[1])


class Leaky(nn.RNNCellBase):
    """Its output is not in its carry, which is nested and does not start at zero."""

    features: int

    @nn.compact
    def __call__(self, carry, inputs):
        drive = nn.Dense(self.features, name="drive")(jnp.concatenate([jnp.tanh(carry["voltage"]), inputs], -1))
        voltage = 0.7 * carry["voltage"] + 0.3 * drive
        return {"voltage": voltage, "age": carry["age"] + 1}, jnp.tanh(voltage)

    def initialize_carry(self, rng, input_shape):
        return {"voltage": jnp.full((input_shape[0], self.features), 0.5), "age": jnp.zeros(input_shape[0], int)}


CORES = {
    "gru": "gru",
    "lstm": "lstm",
    "example": f"{EXAMPLES}/minimal_gru.py:MinimalGRU",
    "flax": nn.LSTMCell,
    "leaky": Leaky,
}


def sequences(core, shared=True):
    spec = shoal.make_env(toy("Counter"), agents=2).spec
    policy = DeterministicPolicy(Architecture(hidden=(), core=core, core_size=3, share_parameters=shared), spec)
    observation, first = np.random.default_rng(0).normal(size=(5, 4, 2, 2)).astype("f"), np.eye(5, 4, -1, bool)
    return policy, jax.jit(policy.init)(jax.random.PRNGKey(0)), observation, first


@pytest.mark.parametrize("core", CORES)
def test_forward_mode_works_through_every_core_and_agrees_with_training_gradient(core):
    policy, weights, observation, first = sequences(CORES[core], shared=core != "leaky")
    carry = ops.trees.repeat(policy.initial_carry(), 4)

    def activity(inputs):
        return jnp.sin(policy.forward(inputs[0], shoal.TimeStep(inputs[1]), carry, first).hidden).sum()

    forward, backward = jax.jit(lambda inputs: (jax.jacfwd(activity)(inputs), ops.grad(activity)(inputs)))(
        (weights, observation)
    )
    assert abs(forward[1]).min() > 0
    assert_close(forward, backward)


def test_a_users_cell_is_unrolled_as_a_plain_loop_would():
    policy, weights, observation, first = sequences(Leaky)
    output = policy.forward(weights, shoal.TimeStep(observation), ops.trees.repeat(policy.initial_carry(), 4), first)
    drive, voltage = weights["actor"]["core"]["cell"]["drive"], np.full((4, 2, 3), 0.5)
    for time in range(5):
        voltage[first[time]] = 0.5
        inputs = np.concatenate([np.tanh(voltage), observation[time], np.broadcast_to(np.eye(2), (4, 2, 2))], -1)
        voltage = np.array(0.7 * voltage + 0.3 * (inputs @ drive["kernel"] + drive["bias"]))
        assert_close((output.hidden[time], output.carry["core.voltage"][time]), (np.tanh(voltage), voltage))
    assert output.carry["core.age"][-1, :, 0].tolist() == [4, 3, 2, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "core"), [("ppo", "leaky"), ("r2d2", "flax"), ("es", "example")])
def test_a_users_core_trains_resumes_and_is_recorded_and_silenced(family, core, tmp_path):
    name, env, settings = FAMILIES[family]
    settings = words(f"{settings} devices=1 eval.absolute_episodes=0 eval.every=200") | {"net.core": CORES[core]}
    whole = shoal.train(name, env, settings | {"steps": 400}, out=tmp_path / "whole").path
    part = shoal.train(name, env, settings | {"steps": 200}, out=tmp_path / "part").path
    assert_same_run(shoal.resume(part, {"steps": 400}).path, whole)
    layer = {"leaky": "drive", "flax": "ii", "example": "forget"}[core]
    recording = xarray.open_dataset(shoal.record(whole, tmp_path / "a.h5", silence=[1], layers=[f"core.cell.{layer}"]))
    for variable in ["hidden", *{"leaky": ["core.voltage"], "flax": ["core.0"], "example": []}[core]]:
        assert recording[variable].dims[-1] == "unit"
        assert recording[variable].values[:, 0].any((0, 1)).tolist() == [True, False, True, True, True]
    assert recording[f"layer.core.cell.{layer}"].shape == recording.hidden.shape
    replayed = xarray.open_dataset(shoal.record(whole, tmp_path / "b.h5", replay=tmp_path / "a.h5", silence=[1]))
    np.testing.assert_allclose(replayed.hidden, recording.hidden, atol=1e-5)


def test_a_stored_runs_core_and_optimiser_need_trust(tmp_path, monkeypatch):
    run = shutil.copytree(TESTS / "fixtures/v1/rec_ppo", tmp_path / "run")
    text = (run / "config.yaml").read_text()
    monkeypatch.delenv("SHOAL_TRUST")
    for key, edited in {
        "net.core": text.replace("core: lstm", "core: evil.py:Cell", 1),
        "critic.core": "core: evil.py:Cell".join(text.rsplit("core: lstm", 1)),
        "algo.optimiser": text + "algo.optimiser: evil.py:steps\n",
    }.items():
        (run / "config.yaml").write_text(edited)
        with pytest.raises(shoal.UsageError, match=f"would be imported and run: {key}=evil.py"):
            shoal.resume(run, {"steps": 10**4})


class Predicts(shoal.PPO):
    """Reads the next observation out of the hidden units, and has a growing bonus for each environment."""

    def init_auxiliary(self, key):
        return jnp.zeros((self.policy.network.hidden_size, 2))

    def auxiliary_loss(self, params, hidden, batch):
        return ((hidden @ params - batch.after.observation) ** 2).sum(-1)

    def init_intrinsic(self, key):
        return shoal.PerEnv(jnp.arange(self.config.num_envs, dtype=float))

    def intrinsic_reward(self, state, rollout, clock):
        bonus = jnp.broadcast_to(state.value[:, None], rollout.after.reward.shape)
        return shoal.PerEnv(state.value + state.value.mean()), bonus, {"bonus": bonus.mean()}


def test_the_hooks_reach_the_targets_and_the_actor_but_not_the_logged_return():
    settings = f"{SMALL} algo.gamma=0 algo.scale_returns=false algo.lr=0.02 algo.max_grad_norm=null"
    rig = Rig(f"{__file__}:Predicts", toy("Counter"), settings)
    rollout = rig.collect()[1]
    state, reward, _ = rig.algorithm._rewards(rig.learner, rollout, rig.clock)
    _, batch, _ = jax.jit(rig.algorithm._advantages)(state, rollout, reward)
    assert_close(batch.target.reshape(8, 4), np.tile(1.0 + np.arange(4), (8, 1)))
    first = rig.iterate().metrics
    assert first["return"].total == 3 * first["return"].count
    assert rig.iterate(20).metrics["auxiliary_loss"].total < 0.05 * first["auxiliary_loss"].total


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm", [f"{__file__}:Predicts", f"{EXAMPLES}/distillation.py:RND"], ids=["predicts", "rnd"]
)
def test_a_subclass_with_state_gets_devices_seeds_exact_resume_and_recording(algorithm, tmp_path):
    def run(extra, out):
        return train(
            algorithm,
            toy("Counter"),
            f"{SMALL} preset=ppo env.other=5 env.agents=2 eval.every=64 {extra}",
            tmp_path / out,
        ).path

    def learnt(run):
        return {
            name.removeprefix("algorithm."): leaf
            for name, leaf in stored(run, "state").items()
            if name.startswith("algorithm.")
        }

    one, two = run("steps=128", "one"), run("steps=128 devices=2", "two")
    assert any(name.startswith("intrinsic") for name in learnt(one))
    assert_close(learnt(two), learnt(one))
    assert_same_run(shoal.resume(run("steps=64 devices=2", "stopped"), {"steps": 128}).path, two)
    assert_close(learnt(run("steps=128 num_seeds=2", "seeds") / "seed-0"), learnt(one), 1e-4)
    assert np.isfinite(xarray.open_dataset(shoal.record(two, tmp_path / "a.h5")).value[:, 0]).all()
