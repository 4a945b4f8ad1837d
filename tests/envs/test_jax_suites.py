"""A few tasks of each JAX suite through the census, and what their settings do."""

import subprocess
import sys

import counters
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from census.jax_suites import compare, offline
from playing import ending, play

import shoal

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("task", "ends_by_time"), [("CartPole-v1", False), ("Pendulum-v1", True), ("Catch-bsuite", False)]
)
def test_gymnax(task, ends_by_time):
    assert compare(f"gymnax/{task}")[0][-1].truncated == ends_by_time


@pytest.mark.parametrize("task", ["connect_four", "leduc_holdem", "2048"])
def test_pgx(task):
    assert compare(f"pgx/{task}")[0][-1].terminated


def test_settings_reach_gymnax_and_the_time_limit_replaces_its_own():
    assert len(play(shoal.make_env("gymnax/MemoryChain-bsuite", memory_length=10, num_bits=2))) == 1 + 11
    assert len(play(shoal.make_env("gymnax/Pendulum-v1", {"env.time_limit": 230}))) == 1 + 230
    assert shoal.make_env("gymnax/Pendulum-v1", max_torque=5.0).spec.action.high == ((5.0,),)


def test_foraging_pays_the_team_one_for_all_the_food():
    last = next(episode[-1] for episode in compare("lbf/6x6-2p-1f") if episode[-1].terminated)
    assert last.reward.tolist() == [1, 1]


def test_the_warehouse_times_out():
    assert ending(compare("rware/tiny-2ag")[0]) == (500, "truncated")


@pytest.mark.parametrize(
    ("task", "grid", "agents", "requests"),
    [("small-4ag", (20, 10), 4, 4), ("tiny-3ag-easy", (11, 10), 3, 6), ("large-6ag-hard", (29, 16), 6, 3)],
)
def test_a_warehouses_name_gives_its_size_agents_and_requests(task, grid, agents, requests):
    env = shoal.make_env(f"rware/{task}")
    info = env.shapes[1].info
    assert (info["grid"].shape[1:], env.spec.num_agents, *info["request_queue"].shape) == (grid, agents, requests)


def test_cleaners_are_a_team_with_one_reward():
    episode = compare("jumanji/Cleaner-v0", time_limit=5, penalty_per_timestep=0.25)[0]
    assert ending(episode) == (5, "truncated") and episode[1].reward.tolist() == [episode[1].reward[0]] * 3
    assert episode[1].reward[0] % 1 == 0.75


def test_a_connector_that_is_done_is_not_alive():
    episode = compare("jumanji/Connector-v3")[0]
    assert episode[0].alive.sum() == 10 and 0 < episode[-2].alive.sum() < 10


def test_a_mask_over_combinations_of_choices_is_obeyed():
    episode = compare("jumanji/Minesweeper-v0")[0]
    assert episode[0].action_mask.shape == (1, 100)
    assert [timestep.action_mask.sum() for timestep in episode[:2]] == [100, 99]


def test_a_task_that_plays_on_with_no_legal_move_leaves_every_move_open():
    env = shoal.make_env("jumanji/Snake-v1", num_rows=1, num_cols=1)
    start = play(env)[0]
    assert not start.observation["action_mask"].any() and start.action_mask.all()


@pytest.mark.parametrize(
    ("name", "options", "length"),
    [
        ("jaxmarl/MPE_simple_speaker_listener_v4", {}, 26),
        ("jaxmarl/MPE_simple_spread_v3", {"action_type": "Continuous"}, 26),
        ("smax/3m", {}, None),
        ("smax/3m", {"max_steps": 2}, 3),
        ("jaxmarl/halfcheetah_6x1", {"episode_length": 4, "backend": "spring"}, 4),
        ("jaxmarl/coin_game", {"num_inner_steps": 3, "num_outer_steps": 2}, 6),
        ("jaxmarl/storm_2p", {"num_inner_steps": 3}, 3),
    ],
)
def test_jaxmarl(name, options, length):
    episode = compare(name, **options)[0]
    last = episode[-1]
    if length:
        assert ending(episode) == (length, "truncated")
    else:
        assert last.terminated and not last.alive.any() and last.info["win_rate"] == 0
    if "speaker" in name:
        assert last.action_mask.sum(-1).tolist() == [3, 5]
    if "spread" in name:
        action = shoal.make_env(name, options).spec.action
        assert np.unique(action.low).tolist() == [0] and np.unique(action.high).tolist() == [1]


def test_hanabi_has_its_legal_moves():
    """At the start, the player can play five cards, discard none, or hint. The other can only wait."""
    mask = compare("jaxmarl/hanabi")[0][0].action_mask
    assert mask[0, :10].tolist() == [False] * 5 + [True] * 5 and not mask[0, -1]
    assert mask[1].tolist() == [False] * 20 + [True]


def test_overcooked_has_unscaled_planes_its_info_layouts_by_name_and_any_limit():
    env = shoal.make_env("jaxmarl/overcooked", layout="coord_ring", time_limit=800)
    assert (env.spec.observation.shape, env.spec.observation.byte_scale) == ((5, 5, 26), 1)
    episode = play(env)
    assert ending(episode) == (800, "truncated")
    assert {"shaped_reward.agent_0", "shaped_reward.agent_1"} <= episode[-1].info.keys()
    urgent = [timestep.observation[0, 0, 0, -1] for timestep in episode]  # The last plane marks the last 40 steps.
    assert np.flatnonzero(urgent).tolist() == list(range(761, 801))


@pytest.mark.parametrize(("tells", "limit", "kind"), [(True, 6, "terminated"), (False, 6, "truncated")])
@pytest.mark.parametrize("longer", [0, 3])
def test_the_switch_riddle_terminates_on_its_last_step_only_if_someone_tells(tells, limit, kind, longer):
    env = shoal.make_env("jaxmarl/switch_riddle", team_reward=True, time_limit=limit + longer if longer else None)
    episode = play(env, lambda time: np.full(3, 2 * (tells and time == limit + longer)))
    assert ending(episode) == (limit + longer, kind)
    assert np.abs(episode[-1].reward).tolist() == [tells] * 3


@pytest.mark.parametrize(
    ("task", "options", "factor"),
    [
        ("MPE_simple_speaker_listener_v4", {}, 1),
        ("MPE_simple_reference_v3", {"local_ratio": 0.0}, 1),
        ("MPE_simple_reference_v3", {}, 2),
    ],
)
def test_the_team_reward_counts_a_shared_reward_once(task, options, factor):
    own, pooled = (
        play(shoal.make_env(f"jaxmarl/{task}", options, team_reward=flag, time_limit=1))[1].reward
        for flag in (False, True)
    )
    np.testing.assert_allclose(pooled, [factor * own.mean()] * 2, rtol=1e-5)


def test_scripted_prey_are_no_agents():
    assert compare("jaxmarl/MPE_simple_facmac_3a_v1")[0][0].observation.shape == (3, 16)


@pytest.mark.parametrize(
    ("name", "options", "length", "kind"),
    [
        ("brax/inverted_pendulum", {"backend": "spring"}, 4, None),
        ("playground/CartpoleBalance", {"action_repeat": 3, "episode_length": 10}, 4, "truncated"),
    ],
)
def test_physics(name, options, length, kind):
    episode = compare(name, **options)[0]
    if kind:  # A balanced pole earns nearly 1 in each of the three repeats.
        assert ending(episode) == (length, kind) and 2 < episode[1].reward[0] <= 3


def test_a_fall_terminates_under_braxs_own_wrappers():
    from brax import envs

    env = shoal.make_env(lambda: envs.create("inverted_pendulum", backend="spring"))
    last = play(env, lambda time: np.ones((1, 1)))[-1]
    assert last.terminated and abs(last.observation[0, 1]) > 0.2


def test_only_a_limit_that_nobody_gave_is_the_default():
    assert shoal.make_env("jumanji/Knapsack-v1").limit_is_default
    assert not shoal.make_env("jumanji/Knapsack-v1", time_limit=1000).limit_is_default
    assert not shoal.make_env("brax/fast").limit_is_default and not shoal.make_env(Numbered).limit_is_default


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("jaxmarl/MPE_simple_spread_v3", {"max_step": 5}, r"env\.max_steps"),
        ("jaxmarl/overcooked", {"layuot": "coord_ring"}, r"env\.layout"),
        ("jaxmarl/overcooked", {"layout": "cramped"}, "cramped_room"),
        ("jaxmarl/overcooked_v2", {"layout": "cramped"}, "Did you mean 'cramped_room"),
        ("jaxmarl/coin_game", {"time_limit": 101}, r"step 100\. Raise env\.num_inner_steps"),
        ("jumanji/Snake-v1", {"rows": 4}, r"env\.num_rows"),
        ("jumanji/Snake", {}, "Snake-v1"),
        ("jumanji/MMST-v0", {"time_limit": 71}, "step 70"),
        ("rware/huge-2ag", {}, "Nag"),
        ("brax/fast", {"speed": 2}, r"env\.speed"),
        ("brax/hopper", {"healthy_rewards": 2}, r"env\.healthy_reward\b"),
        ("brax/hoper", {}, "Did you mean 'hopper"),
    ],
)
def test_what_a_suite_would_swallow_or_cannot_do_is_refused(name, options, message):
    with pytest.raises(shoal.UsageError, match=message):
        shoal.make_env(name, options)


def test_a_download_that_fails_is_named(monkeypatch):
    def clone(*_):
        raise subprocess.CalledProcessError(128, ["git", "clone"])

    monkeypatch.setattr("mujoco_playground.manipulation.load", clone)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    for name in ("playground/PandaPickCube", "jumanji/Sokoban-v0"):
        with offline(name.partition("/")[0]), pytest.raises(shoal.UsageError, match="needs a download"):
            shoal.make_env(name)


class Numbered:
    """Pays the action itself."""

    def __init__(self, several=False):
        self.spec = shoal.EnvSpec(1, shoal.MultiDiscrete((2, 3), (5, -1)) if several else shoal.Discrete(3, 4), 2)

    def reset(self, key):
        return (), shoal.TimeStep(jnp.ones((1, 1), jnp.uint8))

    def step(self, state, action, key):
        return (), self.reset(key)[1]._replace(reward=action.sum(), info={"action": action[0]})


@pytest.mark.parametrize(("several", "choice", "action"), [(False, [2], 6), (True, [[1, 0]], [6, -1])])
def test_a_shoal_environments_choices_count_from_their_start(several, choice, action):
    env = shoal.make_env(Numbered, several=several)
    assert play(env, lambda time: np.array(choice))[1].info["action"].tolist() == action
    assert jax.tree.leaves(env.spec.observation)[0].byte_scale == 255


@pytest.mark.parametrize(
    ("several", "mask", "action"), [(False, [0, 0, 1], 6), (True, [[0, 1, 0], [1, 0, 0]], [6, -1])]
)
def test_a_loaded_policys_choices_count_from_their_start(several, mask, action):
    algorithm = shoal.make_algorithm("ppo", Numbered, {"env.several": several})
    policy = shoal.LoadedPolicy(algorithm, algorithm.init_weights(jax.random.PRNGKey(0)), 0, "policy")
    assert policy.act(np.ones((1, 1), np.uint8), {}, mask=np.array([mask], bool))[0].tolist() == [action]


MODEL = "<mujoco><worldbody><body><joint/><geom size='1'/></body></worldbody></mujoco>"
UNSTABLE = f"""
import sys, gymnasium, shoal

class Unstable(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        import mujoco
        model = mujoco.MjModel.from_xml_string("{MODEL}")
        data = mujoco.MjData(model)
        data.qpos[0] = float("nan")
        mujoco.mj_step(model, data)
        return 0, {{}}

from shoal.envs import registry
env = registry.make(Unstable, {{}})
assert not {{"mujoco", "jax"}} & sys.modules.keys() or "{{early}}"
env.reset(0), env.reset(1)
"""


@pytest.mark.parametrize("early", ["", "import mujoco"])
def test_mujoco_warns_on_standard_error_and_leaves_no_file(early, tmp_path):
    script = early + UNSTABLE.replace("{early}", early)
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert done.stderr.count("unstable") == 1 and not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("task", ["overcooked", "overcooked_v2"])
def test_overcooked_adds_its_shaped_reward_at_the_weight_given(task):
    def rewards(weight):
        env = shoal.make_env(f"jaxmarl/{task}", shaped_reward=weight)

        def step(state, key):
            state, timestep = env.step(state, jax.random.randint(key, (2,), 0, 6), key)
            return state, (timestep.reward, jnp.stack([timestep.info[f"shaped_reward.agent_{n}"] for n in (0, 1)]))

        keys = jax.random.split(jax.random.PRNGKey(0), 399)
        return jax.lax.scan(step, env.reset(keys[0])[0], keys)[1]

    (plain, shaped), (mixed, _) = rewards(0), rewards(0.5)
    assert shaped.any() and (mixed == plain + 0.5 * shaped).all()


def test_playgrounds_warp_is_refused_by_id_and_from_a_factory():
    with pytest.raises(shoal.UsageError, match=r"impl=warp.*env.impl=jax"):
        shoal.make_env("playground/CartpoleBalance", impl="warp")
    with pytest.raises(shoal.UsageError, match=r"impl=warp.*config_overrides"):
        shoal.make_env(lambda: counters.playground_counter(impl="warp"))
