"""Users' own environments and wrappers in each JAX suite. Every task here counts its steps, and times out at 3."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from counters import brax_counter, gymnax_counter, jaxmarl_counter, jumanji_counter, playground_counter
from playing import ending, play

import shoal


def doubled_physics(base, env):
    class Doubled(base):
        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(reward=2 * state.reward)

    return Doubled(env)


def brax(falls=99, batched=False):
    from brax.envs import Wrapper
    from brax.envs.wrappers import training

    if batched:
        return doubled_physics(Wrapper, training.wrap(brax_counter(falls), 3))
    return doubled_physics(Wrapper, training.AutoResetWrapper(training.EpisodeWrapper(brax_counter(falls), 3, 1)))


def playground(falls=99):
    from mujoco_playground import wrapper

    return doubled_physics(wrapper.Wrapper, wrapper.wrap_for_brax_training(playground_counter(falls), 3))


def jumanji(falls=99, batched=False):
    from jumanji import wrappers

    class Doubled(wrappers.Wrapper):
        def step(self, state, action):
            state, timestep = self._env.step(state, action)
            return state, timestep.replace(reward=2 * timestep.reward)

    return Doubled((wrappers.VmapAutoResetWrapper if batched else wrappers.AutoResetWrapper)(jumanji_counter(falls)))


def gymnax(falls=99, legacy=False):
    from gymnax.wrappers import compat, purerl

    class Doubled(purerl.GymnaxWrapper):
        def step(self, key, state, action, params=None):
            observation, state, reward, *rest = self._env.step(key, state, action, params)
            return observation, state, 2 * reward, *rest

    stock = purerl.LogWrapper(purerl.FlattenObservationWrapper(gymnax_counter(falls)))
    return Doubled(compat.LegacyStepAPIWrapper(stock) if legacy else stock)


def doubled_rewards(observation, state, rewards, *rest):
    return observation, state, {agent: 2 * reward for agent, reward in rewards.items()}, *rest


def jaxmarl(falls=99, subclass=False):
    from jaxmarl.wrappers import baselines

    class Doubled(baselines.JaxMARLWrapper):
        def step(self, key, state, actions):
            return doubled_rewards(*self._env.step(key, state, actions))

    class Extended(type(jaxmarl_counter(falls))):
        def step(self, key, state, actions):
            return doubled_rewards(*super().step(key, state, actions))

    return Extended() if subclass else Doubled(baselines.LogWrapper(jaxmarl_counter(falls)))


STACKS = [
    (brax, {}),
    (brax, {"batched": True}),
    (playground, {}),
    (jumanji, {}),
    (jumanji, {"batched": True}),
    (gymnax, {}),
    (gymnax, {"legacy": True}),
    (jaxmarl, {}),
    (jaxmarl, {"subclass": True}),
]


@pytest.mark.parametrize(("factory", "options"), STACKS)
@pytest.mark.parametrize(
    ("settings", "length", "kind"),
    [({}, 3, "truncated"), ({"falls": 3}, 3, "terminated"), ({"time_limit": 5}, 5, "truncated")],
)
def test_a_wrapper_applies_and_the_episode_ends_as_it_should(factory, options, settings, length, kind):
    episode = play(shoal.make_env(factory, options | settings))
    assert ending(episode) == (length, kind)
    assert [timestep.observation[0, 0] for timestep in episode] == list(range(length + 1))
    assert [timestep.reward[0] for timestep in episode[1:]] == [2] * length


def test_the_users_own_objects_stay_as_they_were():
    key, stack, team = jax.random.PRNGKey(0), brax(), jaxmarl()
    for native in (stack, team):
        shoal.make_env(lambda native=native: native, time_limit=5)
    state, (seen, inner) = stack.reset(key), team.reset(key)
    for _ in range(3):
        state = stack.step(state, jnp.zeros(1))
        seen, inner, _, dones, _ = team.step(key, inner, dict.fromkeys(team.agents, 0))
    assert state.done and dones["__all__"] and state.obs == seen["agent_0"] == 0


@pytest.mark.parametrize("factory", [gymnax, jaxmarl])
def test_the_info_and_the_legal_moves_come_through(factory):
    last = play(shoal.make_env(factory))[-1]
    assert last.info["square"] == 9 and "discount" not in last.info
    assert last.action_mask[0].tolist() == [False, True]


@pytest.mark.parametrize("factory", [gymnax_counter, jaxmarl_counter, jumanji_counter])
def test_bytes_are_scaled_by_their_declared_bound(factory):
    assert shoal.make_env(factory).spec.observation.byte_scale == 9


def test_the_team_reward_counts_once_what_a_users_task_shares():
    assert play(shoal.make_env(jaxmarl, team_reward=True))[1].reward.tolist() == [2, 2]


def repeating_brax():
    from brax.envs.wrappers import training

    return training.EpisodeWrapper(brax_counter(), 12, 4)


@pytest.mark.parametrize("factory", [repeating_brax, lambda: playground_counter(episode_length=12, action_repeat=4)])
def test_actions_are_repeated_as_the_task_asks(factory):
    episode = play(shoal.make_env(factory))
    assert ending(episode) == (3, "truncated")
    assert [(timestep.observation[0, 0], timestep.reward[0]) for timestep in episode[1:]] == [(4, 4), (8, 4), (12, 4)]


def test_gymnaxs_gymnasium_wrapper_shows_the_final_observation():
    from gymnax.wrappers.gym import GymnaxToGymWrapper

    env = shoal.make_env(lambda: GymnaxToGymWrapper(gymnax_counter()))
    env.reset(0)
    last = [env.step(np.array([time % 2])) for time in range(3)][-1]
    assert last.truncated and last.observation.tolist() == [[3]]


def holding():
    stack = brax()
    stack.compiled = jax.jit(stack.env.step)
    return stack


def hidden():
    stock = brax().env

    class Hidden(type(brax_counter())):
        def reset(self, rng):
            return stock.reset(rng)

    return Hidden()


def extending():
    from brax.envs.wrappers import training

    return doubled_physics(training.AutoResetWrapper, brax_counter())


def needing_a_batch():
    from brax.envs import Wrapper

    class Sliced(Wrapper):
        def step(self, state, action):
            return self.env.step(state, action[:, :1])

    return Sliced(brax(batched=True).env)


def bridge():
    from gymnax.wrappers.brax import GymnaxToBraxWrapper

    return GymnaxToBraxWrapper(gymnax_counter())


def manager():
    from jaxmarl.wrappers.baselines import CTRolloutManager

    return CTRolloutManager(jaxmarl_counter(), 2)


@pytest.mark.parametrize(
    ("factory", "name"),
    [
        (holding, "Doubled"),
        (hidden, "Hidden"),
        (extending, "Doubled"),
        (needing_a_batch, "Sliced"),
        (bridge, "GymnaxToBraxWrapper"),
        (manager, "CTRolloutManager"),
    ],
)
def test_a_wrapper_that_cannot_be_kept_is_refused_by_name(factory, name):
    with pytest.raises(shoal.UsageError, match=f"wrapper {name}"):
        shoal.make_env(factory)
