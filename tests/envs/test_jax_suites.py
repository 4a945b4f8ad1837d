"""Each adapter against its suite stepped directly, with the same keys and actions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shoal
from shoal.training.compiling import Program


def through_shoal(env, seed=0, choose=None):
    """One episode: its keys, actions and time steps."""
    rng, keys = np.random.default_rng(seed), np.asarray(jax.random.split(jax.random.PRNGKey(seed), 1001))
    step = Program(env.step)
    state, timestep = Program(env.reset)(keys[0])
    actions, timesteps = [], [timestep]
    while not timestep.done:
        mask = np.asarray(timestep.action_mask)
        if isinstance(env.spec.action, shoal.Box):
            action = env.spec.action.from_unit(rng.uniform(-1, 1, mask.shape)).astype(np.float32)
        else:
            action = (rng.random(mask.shape) + mask).argmax(-1).astype(np.int32)
        actions.append(choose(action) if choose else action)
        state, timestep = step(state, actions[-1], keys[len(actions)])
        timesteps.append(timestep)
    return keys, actions, timesteps


def close(ours, theirs, tolerance=1e-4):
    np.testing.assert_allclose(np.ravel(ours), np.ravel(theirs), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("task", "ends_by_time"), [("CartPole-v1", False), ("Pendulum-v1", True), ("Catch-bsuite", False)]
)
def test_gymnax(task, ends_by_time):
    import gymnax

    native, params = gymnax.make(task)
    keys, actions, timesteps = through_shoal(shoal.make_env(f"gymnax/{task}"))
    observation, state = native.reset(keys[0], params)
    close(timesteps[0].observation, observation)
    for key, action, ours in zip(keys[1:], actions, timesteps[1:], strict=False):
        _, state, reward, terminated, truncated, info = native.step(key, state, action[0], params)
        close(ours.observation, info["final_observation"], 1e-2)
        close(ours.reward, reward, 1e-2)
        assert (ours.terminated, ours.truncated) == (terminated, truncated and not terminated)
    assert timesteps[-1].truncated == ends_by_time


def test_settings_reach_gymnax_and_the_time_limit_replaces_its_own():
    assert len(through_shoal(shoal.make_env("gymnax/MemoryChain-bsuite", memory_length=10, num_bits=2))[1]) == 11
    assert len(through_shoal(shoal.make_env("gymnax/Pendulum-v1", {"env.time_limit": 230}))[1]) == 230
    assert shoal.make_env("gymnax/Pendulum-v1", max_torque=5.0).spec.action.high == ((5.0,),)


@pytest.mark.parametrize("name", ["lbf/6x6-2p-1f", "rware/tiny-2ag"])
def test_jumanji(name):
    from shoal.envs import jumanji

    suite, task = name.split("/")
    native = getattr(jumanji, f"make_{suite}")(task, {})
    turn_on_the_spot = (lambda action: 2 + action % 2) if suite == "rware" else None
    keys, actions, timesteps = through_shoal(shoal.make_env(name), 1, turn_on_the_spot)
    (state, theirs), step = Program(native.reset)(keys[0]), Program(native.step)
    for action, ours in zip(actions, timesteps[1:], strict=True):
        state, theirs = step(state, action)
        close(ours.observation, theirs.observation.agents_view)
        close(ours.action_mask, theirs.observation.action_mask)
        close(ours.reward, [np.sum(theirs.reward)] * 2)
        assert ours.done == theirs.last()
    if suite == "rware":
        assert len(actions) == 500 and timesteps[-1].truncated and not timesteps[-1].terminated
    else:
        assert timesteps[-1].terminated and timesteps[-1].reward.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("name", "options", "length"),
    [
        ("jaxmarl/MPE_simple_speaker_listener_v4", {}, 26),
        ("jaxmarl/MPE_simple_spread_v3", {"action_type": "Continuous"}, 26),
        ("smax/3m", {}, None),
        ("smax/3m", {"max_steps": 2}, 3),
        ("jaxmarl/halfcheetah_6x1", {"episode_length": 4, "backend": "spring"}, 4),
    ],
)
def test_jaxmarl(name, options, length):
    from shoal.envs import jaxmarl

    suite, task = name.split("/")
    native, env = getattr(jaxmarl, f"make_{suite}")(task, options), shoal.make_env(name, options)
    keys, actions, timesteps = through_shoal(env)
    (_, state), step = Program(native.reset)(keys[0]), jax.jit(native.step_env)
    for key, action, ours in zip(keys[1:], actions, timesteps[1:], strict=False):
        observations, state, rewards, dones, _ = step(key, state, dict(zip(native.agents, action, strict=True)))
        for index, agent in enumerate(native.agents):
            padding = ours.observation.shape[1] - len(observations[agent])
            close(ours.observation[index], np.pad(observations[agent], (0, padding)), 1e-3)
            close(ours.reward[index], rewards[agent], 1e-3)
            if suite == "smax":
                assert ours.alive[index] != dones[agent]
                close(ours.action_mask[index], native.get_avail_actions(state)[agent])
                close(ours.global_state, observations["world_state"])
        assert ours.done == dones["__all__"]
    last = timesteps[-1]
    if length:
        assert (len(actions), last.truncated, last.terminated) == (length, True, False)
    else:
        assert last.terminated and not last.alive.any() and last.info["win_rate"] == 0
    if "speaker" in name:
        assert last.action_mask.sum(-1).tolist() == [3, 5]
    if "spread" in name:
        assert np.unique(env.spec.action.low).tolist() == [0] and np.unique(env.spec.action.high).tolist() == [1]


@pytest.mark.parametrize("name", ["brax/inverted_pendulum", "playground/CartpoleBalance"])
def test_physics(name):
    if name.startswith("brax"):
        from brax import envs

        native = envs.get_environment("inverted_pendulum", backend="spring")
        env = shoal.make_env(lambda: envs.create("inverted_pendulum", backend="spring"))
    else:
        from mujoco_playground import registry

        native, env = (
            registry.load("CartpoleBalance", config_overrides={"impl": "jax"}),
            shoal.make_env(name, time_limit=5),
        )
    keys, actions, timesteps = through_shoal(env)
    state, step = Program(native.reset)(keys[0]), Program(native.step)
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), state)
    for action, ours in zip(actions, timesteps[1:], strict=True):
        state = step(state, action[0])
        close(ours.observation, state.obs, 1e-3)
        close(ours.reward, state.reward, 1e-3)
        assert ours.terminated == state.done
    assert timesteps[-1].truncated == name.startswith("playground")


def test_a_setting_that_a_suite_would_swallow_is_refused():
    with pytest.raises(shoal.UsageError, match=r"env\.max_steps"):
        shoal.make_env("jaxmarl/MPE_simple_spread_v3", max_step=5)
