"""What networks see of an observation: codes one-hot, and nothing that is privileged."""

import json
import shutil
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import xarray
from counters import Count, brax_counter, gymnax_counter, jaxmarl_counter, playground_counter
from dm_env import specs
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from habits import CLOCK, Control, Shows, Team
from support import TESTS, train

import shoal
from shoal.contracts.layout import OutsideSpace
from shoal.setup import checking
from shoal.storage.run import RunFolder

PAIR = spaces.MultiDiscrete([3, 2], start=[5, 0])


def first(factory, **settings):
    env = shoal.make_env(factory, **settings)
    return jax.jit(env.reset)(jax.random.PRNGKey(0))[1] if hasattr(env, "shapes") else env.reset(0)


def gymnax_showing(space, seen):
    class Showing(type(gymnax_counter())):
        def reset_env(self, key, params):
            return seen, super().reset_env(key, params)[1]

        def step_env(self, key, state, action, params):
            return seen, *super().step_env(key, state, action, params)[1:]

        def observation_space(self, params):
            return space

    return Showing()


def jaxmarl_codes(seen=(2, 0)):
    from jaxmarl.environments.spaces import MultiDiscrete

    class Showing(type(jaxmarl_counter())):
        def reset(self, key):
            return dict.fromkeys(self.agents, jnp.array(seen)), super().reset(key)[1]

        def step_env(self, key, state, actions):
            return self.reset(key)[0], *super().step_env(key, state, actions)[1:]

        def observation_space(self, agent):
            return MultiDiscrete([3, 2])

    return Showing()


def jumanji_codes(agents=None):
    from jumanji import Environment, specs, types

    seen = {"agents_view": jnp.array([[2, 0], [0, 1]])} if agents else jnp.array([2, 0])
    codes = specs.MultiDiscreteArray(jnp.array([[3, 2]] * agents if agents else [3, 2]))

    class Showing(Environment):
        num_agents = agents
        observation_spec = cached_property(lambda self: {"agents_view": codes} if agents else codes)
        action_spec = cached_property(
            lambda self: specs.MultiDiscreteArray(jnp.array([2, 2])) if agents else specs.DiscreteArray(2)
        )

        def reset(self, key):
            return Count(jnp.int32(0), key), types.restart(seen)

        def step(self, state, action):
            return state, types.transition(1.0, seen)

    return Showing()


FLAGS = [0, 0, 1, 1, 0]
CODES = {
    "gymnasium": (lambda: Shows(PAIR, [7, 0]), [FLAGS]),
    "bytes": (lambda: Shows(spaces.MultiDiscrete([3, 2], np.uint8), np.uint8([2, 0])), [FLAGS]),
    "nested": (lambda: Shows(spaces.Tuple([PAIR]), ([7, 0],)), ([FLAGS],)),
    "a grid": (lambda: Shows(spaces.MultiDiscrete([[2, 2]]), [[1, 0]]), [[[[0, 1], [1, 0]]]]),
    "a ragged grid": (lambda: Shows(spaces.MultiDiscrete([[3], [2]]), [[2], [0]]), [FLAGS]),
    "vector": (lambda num_envs: SyncVectorEnv([lambda: Shows(PAIR, [7, 0])] * num_envs), [FLAGS]),
    "unequal agents": (lambda: Team(a=Shows(PAIR, [7, 0]), b=Shows(CLOCK, [9])), [FLAGS, [9, 0, 0, 0, 0]]),
    "gymnax": (lambda: gymnax_showing(spaces.Dict(a=spaces.Discrete(3)), {"a": jnp.int32(1)}), {"a": [[0, 1, 0]]}),
    "jaxmarl": (jaxmarl_codes, [FLAGS, FLAGS]),
    "jumanji": (jumanji_codes, [FLAGS]),
    "a jumanji team": (lambda: jumanji_codes(2), [FLAGS, [1, 0, 0, 0, 1]]),
}


@pytest.mark.parametrize("name", CODES)
def test_codes_are_one_hot(name):
    factory, expected = CODES[name]
    assert jax.tree.map(lambda leaf: leaf.tolist(), first(factory).observation) == expected


def test_a_global_state_of_codes_is_one_hot():
    team = Team(a=Shows())
    team.state, team.state_space = lambda: np.array([7, 0]), PAIR
    assert first(lambda: team).global_state.tolist() == FLAGS


def test_a_code_outside_its_space_or_too_many_flags_is_an_error():
    with pytest.raises(OutsideSpace, match=r"entry 1 .* is 2, .* from 0 to 1"):
        first(lambda: Shows(PAIR, [5, 2]))
    with pytest.raises(shoal.UsageError, match=r"1,806,336 numbers .* env\.one_hot_codes=false"):
        first(lambda: Shows(spaces.MultiDiscrete(np.full((84, 84), 256))))


@pytest.mark.slow
def test_a_code_outside_its_space_is_refused_in_jax():
    with pytest.raises(shoal.UsageError, match="observation holds a value outside its space"):
        checking.check(lambda: jaxmarl_codes((3, 0)), {})


class Lookup(Shows):
    """Pays 1 for the parity of its first code, which no line through the codes gives."""

    def __init__(self):
        super().__init__(spaces.MultiDiscrete([8, 2], start=[10, 0]), actions=spaces.Discrete(2), length=4)

    def reset(self, *, seed=None, options=None):
        super(Shows, self).reset(seed=seed)
        return super().reset()

    def observe(self):
        self.codes = self.np_random.integers([10, 0], [18, 2])
        return self.codes

    def step(self, action):
        reward = float(action == self.codes[0] % 2)
        seen, _, *rest = super().step(action)
        return seen, reward, *rest


@pytest.mark.slow
def test_codes_are_learnt_recorded_loaded_and_exported(tmp_path):
    settings = "steps=1500 num_envs=4 algo.rollout_length=16 algo.lr=0.01 net.hidden=[8] eval.episodes=8 eval.every=1e9"
    result = train("ppo", f"{__file__}:Lookup", settings, tmp_path / "run")
    assert result.summary["final"]["return"] == 4
    every = np.array([[item, other] for item in range(10, 18) for other in (0, 1)])
    policy, session = (
        shoal.load(result.path),
        onnxruntime.InferenceSession(shoal.export(result.path, tmp_path / "a.onnx")),
    )
    assert [policy.act(codes, {})[0] for codes in every] == (every[:, 0] % 2).tolist()
    assert session.run(["action"], {"observation": every})[0].tolist() == (every[:, 0] % 2).tolist()
    with xarray.open_dataset(shoal.record(result.path, tmp_path / "a.h5", episodes=2)) as data:
        np.testing.assert_array_equal(data.observation[..., :8].values.argmax(-1) % 2, data.action)


SEEN = {"state": np.float32([1, 2]), "privileged_state": np.float32([3, 4, 5]), "depth": np.float32([6])}


def physics(counter, seen):
    class Showing(type(counter)):
        def reset(self, rng):
            return super().reset(rng).replace(obs=seen)

        def step(self, state, action):
            return state

    showing = object.__new__(Showing)
    vars(showing).update(vars(counter))
    return showing


def boxes(seen):
    return spaces.Dict({key: spaces.Box(0, 9, part.shape) for key, part in seen.items()})


SHOWING = {
    "brax": lambda seen: physics(brax_counter(), seen),
    "playground": lambda seen: physics(playground_counter(), seen),
    "gymnax": lambda seen: gymnax_showing(boxes(seen), seen),
    "gymnasium": lambda seen: Shows(boxes(seen), seen),
    "dm_env": lambda seen: Control({key: specs.Array(part.shape, float) for key, part in seen.items()}, seen),
}


def listed(tree):
    return jax.tree.map(lambda leaf: leaf.tolist(), tree)


@pytest.mark.parametrize("suite", SHOWING)
def test_the_policy_never_sees_what_is_privileged(suite):
    def seen_by_each(seen):
        start = first(lambda: SHOWING[suite](seen))
        return listed((start.observation, start.global_state))

    assert seen_by_each(SEEN) == ({"state": [[1, 2]], "depth": [[6]]}, [3, 4, 5])
    two = {"state": SEEN["state"], "privileged_state": SEEN["privileged_state"], "privileged_map": SEEN["depth"]}
    assert seen_by_each(two) == ([[1, 2]], {"privileged_state": [3, 4, 5], "privileged_map": [6]})


def test_a_loaded_policy_takes_the_whole_observation_and_ignores_what_is_privileged():
    algorithm = shoal.make_algorithm("ppo", lambda: SHOWING["brax"](SEEN), {"net.hidden": [2]})
    policy = shoal.LoadedPolicy(algorithm, jax.jit(algorithm.init_weights)(jax.random.PRNGKey(0)), 0, "policy")
    actions = [policy.act(SEEN | {key: -9 * SEEN[key]}, {})[0] for key in ("privileged_state", "state")]
    assert actions[0] == policy.act(SEEN, {})[0] != actions[1]


def test_an_observation_that_is_all_privileged_is_refused():
    with pytest.raises(shoal.UsageError, match="only privileged_state"):
        first(lambda: SHOWING["gymnasium"]({"privileged_state": SEEN["state"]}))


def test_a_run_of_an_earlier_format_keeps_its_reading(tmp_path):
    run = shutil.copytree(TESTS / "fixtures/v2/own_core", tmp_path / "run")
    description = json.loads((run / "run.json").read_text())
    description["spec"]["observation"] = {
        "type": "dict",
        "items": {"privileged_state": description["spec"]["observation"]},
    }
    (run / "run.json").write_text(json.dumps(description))
    stored = {key: value for key, value in RunFolder(run).settings().items() if key.startswith("env.")}
    reading = {key: stored[f"env.{key}"] for key in ("one_hot_codes", "hide_privileged", "waive")}
    assert first(CODES["gymnasium"][0], **reading).observation.tolist() == [[7, 0]]
    assert first(CODES["bytes"][0], **reading).observation.dtype == np.uint8
    assert first(jaxmarl_codes, **reading).observation.tolist() == [[2, 0], [2, 0]]
    assert first(lambda: SHOWING["brax"](SEEN), **reading).observation.keys() == SEEN.keys()
    assert first(lambda: Shows(info={"legal_action_mask": [0, 1, 1]}), **reading).action_mask.all()
