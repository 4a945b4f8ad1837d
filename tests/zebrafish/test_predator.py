import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tank import action, blind, exactly, play, repeats, scene

PLAIN = "prey.count=0 arena.salt=false rewards.energy=0"


def test_a_still_fish_is_caught_and_one_that_leaves_escapes_and_neither_ends_the_episode():
    env = blind(f"{PLAIN} {exactly('burst', 7)}", "forage")
    attacked = jax.jit(lambda actions: play(env, scene(env, predator=(0, 18)), actions[:, None])[1])
    still, fled = attacked(action(*["null"] * 12)), attacked(action("burst", *["null"] * 11))
    # It moves 1.8 mm a step, and touches the head from 6.65 mm.
    np.testing.assert_allclose(still.info["predator_distance"][:7, 0], [16.2, 14.4, 12.6, 10.8, 9, 7.2, np.nan], 1e-5)
    np.testing.assert_allclose(still.info["predator_angle"][:6], np.pi / 2, 1e-5)
    assert still.reward[:, 0].tolist() == [0] * 6 + [-2] + [0] * 5
    assert fled.reward[:, 0].tolist() == [0] * 9 + [2] + [0] * 2
    totals = [[int(steps.info[name][-1, 0]) for name in ("escapes", "attacks")] for steps in (still, fled)]
    assert totals == [[0, 1], [1, 1]] and not (still.terminated.any() or fled.terminated.any())


def test_a_fish_that_darts_through_the_predator_is_caught():
    env = blind(f"{PLAIN} {exactly('burst', 30)}", "forage")
    assert play(env, scene(env, predator=(18, 0)), [action("burst")])[1].info["caught"][0, 0] == 1


@pytest.mark.slow
def test_attacks_begin_only_in_five_late_epochs_and_away_from_walls():
    env = blind(PLAIN, "forage")

    def episode(place, key):
        state = scene(env, place, key=key)
        return state.attack.epochs, play(env, state, jnp.full((1000, 1), action("null")[0]), key)[1].info

    epochs, info = repeats(lambda key: episode((0, 115), key), 200)
    assert epochs.shape == (200, 5) and 40 <= epochs.min() < 41 and 189 < epochs.max() <= 190
    seconds, present = info["seconds"][:, 1:, None], ~np.isnan(info["predator_distance"][..., 0])
    dangerous = ((epochs[:, None] <= seconds) & (seconds < epochs[:, None] + 10)).any(-1)
    begins = present[:, 1:] & ~present[:, :-1]
    assert not begins[~dangerous].any()
    assert begins[dangerous & ~present[:, :-1]].mean() == pytest.approx(0.07, rel=0.07)
    np.testing.assert_allclose(info["predator_distance"][:, 1:][begins], 18, 1e-5)
    assert np.nanmax(info["predator_position"][..., 1]) <= 125
    assert not repeats(lambda key: episode((0, 115.5), key), 20)[1]["attacks"].any()


def test_a_fleeing_fish_is_caught_when_it_would_be_in_a_simulation_of_small_steps():
    env, rng = blind(f"{PLAIN} {exactly('burst', 12.5)}", "forage"), np.random.default_rng(0)
    headings, distances, times = (
        rng.uniform(0, 360, 3000),
        rng.uniform(6.7, 12, 3000),
        np.linspace(0, 0.2, 401)[:, None],
    )

    def caught(heading, distance):
        return play(env, scene(env, heading=heading, predator=(distance, 0)), [action("burst")])[1].info["caught"][0, 0]

    fish = 12.5 * (1 - np.exp(-times / 0.056)) * np.exp(1j * np.radians(headings))
    expected = (abs(distances - 9 * times - fish) <= 6.65).any(0)
    assert 600 < expected.sum() < 1200 and (jax.jit(jax.vmap(caught))(headings, distances) != expected).mean() < 0.003


def test_among_several_fish_it_attacks_a_living_one_and_appears_on_top_of_none():
    env = blind(f"{PLAIN} fish.count=3 predator.earliest=0 predator.chance=1", "forage")
    state = scene(env, [(0, 0), (50, 0), (70, 0)], [0, 0, 0])
    state = state._replace(
        fish=state.fish._replace(energy=jnp.array([-1.0, 1, 1])), attack=state.attack._replace(epochs=jnp.zeros(5))
    )
    states, steps = repeats(lambda key: play(env, state, [action("null", "null", "null")] * 8, key), 600)
    begun = states.attack.active[:, 0]
    assert 0.85 < begun.mean() < 0.95 and set(states.attack.victim[begun, 0]) == {1, 2}
    assert steps.info["predator_distance"][begun, 0, 1:].min() > 6.65 and not steps.info["escapes"].any()
