"""Exported policies, against `shoal.load` over whole episodes."""

import contextlib
import functools
import json
import subprocess
import sys

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pettingzoo
import pytest
from families import FAMILIES
from support import TESTS, TRIVIAL, toy, train, words

import shoal
from shoal.cli import main
from shoal.contracts import spaces
from shoal.exporting.onnx import rules
from shoal.exporting.onnx.graph import Graph
from shoal.exporting.onnx.translation import translate
from shoal.training import keys
from shoal.training.programs.compiling import Program

slow = pytest.mark.slow
TINY = "num_envs=4 algo.rollout_length=8 algo.minibatches=1 algo.epochs=1 net.hidden=[6] eval.episodes=2"
CASES = {
    "feed-forward": ("ppo", "gymnasium/CartPole-v1", TINY, ["observation"]),
    "continuous": ("ppo", "gymnasium/Pendulum-v1", f"{TINY} env.time_limit=20", ["observation"]),
    "masked, of one number": ("ppo", "gymnasium/Taxi-v4", f"{TINY} env.time_limit=20", ["observation", "mask"]),
    "images": (
        "ppo",
        "gymnax/Breakout-MinAtar",
        f"{TINY} net.encoder=cnn net.channel_norm=true algo.lr=1e-4",
        ["observation"],
    ),
    "a recurrent team": (
        "rec_ippo",
        "lbf/2s-8x8-2p-2f-coop",
        f"{TINY} algo.share_parameters=false net.activation=gelu env.time_limit=20",
        ["observation", "mask", "hidden"],
    ),
    "unequal agents": ("ff_ippo", "jaxmarl/MPE_simple_speaker_listener_v4", f"{TINY} algo.lr=1e-6", ["observation"]),
    "turns": ("rec_ppo", "pgx/tic_tac_toe", TINY, None),
    "mat": ("mat", *FAMILIES["mat"][1:], None),
    **{name: (*FAMILIES[name], None) for name in ("ppo", "sac", "r2d2", "low_rank_es")},
    "sable": (*FAMILIES["mat"], None),
}


def episode(env, policy, apply, seed):
    """Each time step that `shoal.load`'s policy saw, and its action."""
    in_jax, key, steps, carry = hasattr(env, "shapes"), jax.random.PRNGKey(seed), [], policy.initial_carry()
    state, timestep = env.reset(key) if in_jax else (None, env.reset(seed))
    while not timestep.done:
        seen = timestep.observation, carry, None, timestep.action_mask, timestep.reward, timestep.acting
        action, carry, _ = apply(policy.params, *seen)
        steps.append((jax.tree.map(np.asarray, timestep._replace(info=None)), np.asarray(action)))
        key = jax.random.fold_in(key, 0)
        state, timestep = env.step(state, action, key) if in_jax else (None, env.step(np.asarray(action)))
    return steps


def exported_actions(session, timesteps):
    """For episodes side by side, with the file's own memory. One that has ended repeats its last step."""
    first = json.loads(session.get_modelmeta().custom_metadata_map["initial_carry"])
    carry = {name: np.float32([value] * len(timesteps)) for name, value in first.items()}
    for time in range(max(map(len, timesteps))):
        now = jax.tree.map(lambda *rows: np.stack(rows), *(each[min(time, len(each) - 1)] for each in timesteps))
        seen = dict(spaces.leaves(now.observation, "observation"))
        offered = seen | {"mask": now.action_mask, "reward": now.reward, "acting": now.acting} | carry
        offered.setdefault("observation", next(iter(seen.values())))
        inputs = {}
        for each in (*session.get_inputs(), *session.get_overridable_initializers()):
            array = offered[each.name].argmax(-1) if each.type == "tensor(int64)" else offered[each.name]
            inputs[each.name] = array.reshape(-1, *each.shape[1:])
        results = dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs), strict=True))
        carry = {name: results[f"next_{name}"] for name in carry}
        yield results["action"]


@pytest.mark.parametrize("case", [name if name == "feed-forward" else pytest.param(name, marks=slow) for name in CASES])
def test_onnxruntime_takes_the_loaded_policys_actions_over_whole_episodes(case, tmp_path):
    algorithm, name, settings, inputs = CASES[case]
    run = train(algorithm, name, f"{settings} steps=96", tmp_path / "run").path
    path, policy = shoal.export(run, tmp_path / "policy.onnx"), shoal.load(run)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    assert session.get_outputs()[0].name == "action"
    assert inputs is None or [each.name for each in session.get_inputs()] == inputs
    given = {key: value for key, value in words(settings).items() if key.startswith("env.")}
    with contextlib.closing(shoal.make_env(name, given)) as env:
        if hasattr(env, "shapes"):
            env.reset, env.step = Program(env.reset), Program(env.step)
        episodes = list(map(functools.partial(episode, env, policy, jax.jit(policy.apply)), range(7)))
    assert len({action.tobytes() for each in episodes for _, action in each}) > 1
    for batch in (episodes[:1], episodes):
        actions = np.stack(list(exported_actions(session, [[step for step, _ in each] for each in batch])), 1)
        for ours, each in zip(actions, batch, strict=True):
            expected = np.stack([action for _, action in each])
            np.testing.assert_allclose(ours[: len(each)].reshape(expected.shape), expected, atol=1e-4)


TABLE = np.arange(12.0, dtype=np.float32).reshape(4, 3)
FUNCTIONS = {
    "activations": lambda x: [getattr(nn, name)(x) for name in ("elu", "gelu", "silu", "softplus", "softmax")],
    "moves": lambda x: [x[::-1, 1::2], jnp.pad(x, 1), jnp.roll(x, 2, 1), x.at[1, :2].set(7), x[jnp.array([2, 0])]],
    "joins": lambda x: [jnp.concatenate([x.T, jnp.ones((1, 4))]), jnp.stack([x, -x], 1), *jnp.split(x, 2, 1)],
    "flags": lambda x: [(x > 0).any(1), (x > -1).all(0), jnp.where(x > 0, x < 1, x < -1), x != 0, jnp.isfinite(x)],
    "sums": lambda x: [x.prod(0), x.min(), x.argmin(1), x.cumsum(1), x**3, x % 0.3, x @ x.T, TABLE.T @ x],
    "angles": lambda x: [
        jnp.round(2 * x),
        jax.lax.round(jnp.round(2 * x) / 2),
        jnp.arctan2(x, x[::-1]),
        jnp.arctan2(x * 0, x > 0),
    ],
    "pooling": lambda x: [pool(x[None, ..., None], (2, 3), (2, 2), "SAME") for pool in (nn.max_pool, nn.avg_pool)],
    "embedding": lambda x: [jnp.take(TABLE, (x > 0).sum(0) % 4, axis=0)],
    "branches": lambda x: [jax.lax.cond(x[0, 0] > 0, jnp.sin, lambda x: x * 0, x)],
    "loops": lambda x: list(jax.lax.scan(lambda total, row: (2 * total + row, total), x[0], x, reverse=True)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_a_users_network_may_compute_is_translated(name):
    batch, graph = np.random.default_rng(0).normal(size=(5, 4, 6)).astype(np.float32), Graph()
    results = translate(graph, jax.make_jaxpr(FUNCTIONS[name])(batch[0]), [graph.input("x", (4, 6), np.float32)])
    model = graph.model({f"y{index}": result for index, result in enumerate(results)})
    ours = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": batch})
    for got, wanted in zip(ours, jax.jit(jax.vmap(FUNCTIONS[name]))(batch), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5, rtol=1e-5, strict=True)


class Sorted(nn.Module):
    def __call__(self, observation):
        return jnp.sort(observation)


@slow
def test_a_policy_that_cannot_be_translated_or_that_would_differ_leaves_no_file(tmp_path, monkeypatch, capsys):
    def refusal(run, out="new/policy.onnx"):
        assert main(["export", str(run), "--out", str(tmp_path / out)]) == 2 and not (tmp_path / "new").exists()
        return capsys.readouterr().err

    sorting = train(
        "ppo", "gymnasium/Pendulum-v1", f"{TINY} steps=1 net.encoder={__file__}:Sorted", tmp_path / "a"
    ).path
    assert "JAX's `sort`" in refusal(sorting)
    plain = train("ppo", "gymnasium/Pendulum-v1", f"{TINY} steps=1", tmp_path / "b").path
    assert "should end in .onnx" in refusal(plain, "new/policy.bin")
    monkeypatch.setitem(rules._SAME, "tanh", "Sin")
    assert "`action` would differ" in refusal(plain)


@slow
def test_one_team_is_exported_where_chance_plays_the_other(tmp_path):
    teams = "teams.a.agents=[0] teams.b.agents=[1,2] teams.b.policy=random"
    run = train("ppo", toy("Match"), f"{TINY} steps=1 {teams}", tmp_path / "run").path
    with pytest.raises(shoal.UsageError, match="--team a"):
        shoal.export(run, tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(shoal.export(run, tmp_path / "a.onnx", team="a"))
    assert session.get_outputs()[0].shape == ["batch", 1]


@slow
def test_the_example_earns_what_evaluation_does_and_imports_no_jax(tmp_path):
    run = train("rec_ppo", "gymnasium/CartPole-v1", f"{TINY} steps=96 eval.greedy=true", tmp_path / "run").path
    seed, path = keys.episode_seeds(0, 1)[0], shoal.export(run, tmp_path / "policy.onnx")
    code = f"import sys, play_onnx; print(play_onnx.play('{path}', 'CartPole-v1', {seed}), 'jax' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=TESTS.parent / "examples", text=True)
    assert printed.split() == [str(shoal.evaluate(run, episodes=1)["return"]), "False"]


class Dials(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, (3,))
    action_space = gymnasium.spaces.MultiDiscrete([2, 6], start=[10, 0])

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {"action_mask": np.ones(8, bool)}

    def step(self, action):
        return np.zeros(3, np.float32), 0.0, True, False, {"action_mask": np.ones(8, bool)}


@slow
def test_no_mask_can_make_an_action_outside_its_space_legal(tmp_path):
    run = train("ppo", Dials, f"{TINY} steps=1", tmp_path / "run").path
    session = onnxruntime.InferenceSession(shoal.export(run, tmp_path / "policy.onnx", env=Dials))
    observations = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    (actions,) = session.run(None, {"observation": observations, "mask": np.ones((200, 2, 6), bool)})
    assert set(actions[:, 0]) == {10, 11} and actions[:, 1].max() > 1


class Unequal(pettingzoo.ParallelEnv):
    metadata, possible_agents = {}, ["eye", "ear"]
    seen = {
        "eye": gymnasium.spaces.Dict(
            a=gymnasium.spaces.Discrete(3, start=1), b=gymnasium.spaces.Box(0, 99, (2,), "uint8")
        ),
        "ear": gymnasium.spaces.Box(-1, 1, (2,)),
    }

    def observation_space(self, agent):
        return self.seen[agent]

    def action_space(self, agent):
        return gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.agents = ["eye", "ear"]
        return {"eye": {"a": 2, "b": np.uint8([90, 7])}, "ear": np.float32([0.5, -1])}, {"eye": {}, "ear": {}}

    def step(self, actions):
        (observations, infos), self.agents = self.reset(), []
        return observations, *(dict.fromkeys(actions, value) for value in (0.0, True, False)), infos


@slow
def test_unequal_agents_bytes_are_scaled_inside_the_file(tmp_path):
    run = train("ff_ippo", Unequal, f"{TINY} steps=1", tmp_path / "run").path
    session = onnxruntime.InferenceSession(shoal.export(run, tmp_path / "policy.onnx", env=Unequal))
    (actions,) = session.run(None, {"observation": np.float32([[[0, 1, 0, 90, 7], [0.5, -1, 0, 0, 0]]])})
    expected, _, _ = shoal.load(run).act(Unequal().reset()[0], {})
    np.testing.assert_allclose(actions[0], [expected["eye"], expected["ear"]], atol=1e-6)


class Curfew(gymnasium.Env):
    """The second action pays, but is forbidden from step 390 of 400. Only then is there a mask."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.time += 1
        info = {"action_mask": np.array([1, 0], np.int8)} if self.time >= 390 else {}
        return np.ones(1, np.float32), float(action), self.time == 400, False, info


@slow
def test_the_file_takes_a_mask_that_the_run_met_only_late_in_its_episodes(tmp_path):
    run = train(TRIVIAL, Curfew, "steps=64 eval.every=64", tmp_path / "run").path
    session = onnxruntime.InferenceSession(shoal.export(run, tmp_path / "a.onnx"))
    inputs = {"observation": np.ones((2, 1), np.float32), "mask": np.array([[True, True], [True, False]])}
    assert session.run(["action"], inputs)[0].tolist() == [1, 0]
