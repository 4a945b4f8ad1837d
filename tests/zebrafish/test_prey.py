import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tank import KEY, STILL_PREY, action, blind, exactly, play, points, repeats, scene


def moves(env, state, steps):
    """Each prey's motion in each step beside a still fish, as a complex number."""
    places = jax.jit(lambda: play(env, state, [action("null")] * steps)[1].info["prey_position"])()
    return np.diff(np.asarray(places, float) @ [1, 1j], axis=0)


def test_prey_far_from_the_fish_swim_as_published():
    env = blind("prey.count=2000")
    motion = moves(env, scene(env, (100, 100), prey=np.zeros((2000, 2))), 100)
    speed, turn = abs(motion) / 0.2, np.degrees(np.angle(motion[1:] / motion[:-1]))
    np.testing.assert_allclose(speed, speed.round(), atol=1e-3)
    assert set(speed.round().ravel()) == {1, 2} and (speed > 1.5).mean() == pytest.approx(0.2, abs=0.015)
    assert (abs(np.diff(speed, axis=0)) > 0.5).mean() == pytest.approx(0.05 * 2 * 0.2 * 0.8, rel=0.07)
    wide = abs(turn) > 8.61
    assert wide.mean() == pytest.approx(0.04 * (1 - 8.6 / 180), rel=0.05)
    np.testing.assert_allclose(np.quantile(turn[~wide], [0, 0.25, 0.5, 1]), [-8.6, -4.3, 0, 8.6], atol=0.1)
    np.testing.assert_allclose(np.quantile(turn[wide], [0.25, 0.75]), [-94.3, 94.3], atol=5)


def test_prey_within_ten_millimetres_jump_along_their_own_heading():
    env = blind("prey.count=8000 prey.slow_speed=0 prey.fast_speed=0")
    state = scene(env, prey=[(0, 9.9), (0, 10.1)] * 4000)
    jumps = jax.jit(env.step)(state, action("null"), KEY)[0].swarm.position - state.swarm.position
    assert not jumps.y.any() and not jumps.x[1::2].any()
    assert np.unique(jumps.x[::2].round(5)).tolist() == pytest.approx([0, 0.36])
    assert (jumps.x[::2] > 0).mean() == pytest.approx(0.3, abs=0.025)


@pytest.mark.slow
def test_prey_stay_in_their_patches_and_within_the_walls():
    for env, centres, half in (
        (blind(task="patchy"), np.tile([[0, 60], [0, -60], [70, 0]], (10, 1)), 10),
        (blind("arena.size=20"), 0, 9.9),
    ):
        places = play(env, scene(env), [action("null")] * 400)[1].info["prey_position"] - centres
        assert half - 0.1 < abs(places).max() <= half + 1e-4
        assert places[200:].std() == pytest.approx(half / 3**0.5, rel=0.1)  # None gather at an edge.


def captured_in_substeps(x, y, velocity, distance):
    """The capture rule, in 2,000 steps of 0.05 ms."""
    for time in np.linspace(0, 0.1, 2001):
        ahead, aside = x + velocity[0] * time - distance * (1 - np.exp(-time / 0.056)), y + velocity[1] * time
        if np.hypot(ahead, aside) <= 0.3:
            return abs(np.arctan2(aside, ahead)) <= np.pi / 4
    return False


def strike(env, prey, bout="long_capture", **swarm):
    state = scene(env, prey=prey)
    return jax.jit(env.step)(state._replace(swarm=state.swarm._replace(**swarm)), action(bout), KEY)


def test_the_capture_zone_is_what_the_mouth_meets_from_the_front_in_a_tenth_of_a_second():
    reach = 4 * (1 - np.exp(-0.1 / 0.056)) + 0.3
    inside = [(2, 0), (2, 0.21), (2, -0.21), (reach - 0.005, 0), (0.2, 0.1)]
    outside = [(2, 0.214), (2, -0.214), (reach + 0.005, 0), (0.1, 0.2), (-0.2, 0), (-2, 0)]
    state, step = strike(blind(f"prey.count=11 {STILL_PREY} {exactly('long_capture', 4)}"), inside + outside)
    assert state.swarm.alive.tolist() == [False] * 5 + [True] * 6
    assert step.info["captured"] == step.info["captures"] == 5 and step.reward[0] == pytest.approx(15 - 0.047)
    assert np.isnan(step.info["prey_position"][:5]).all() and step.info["nearest_prey"] == 7


def test_moving_prey_are_caught_as_in_a_simulation_of_small_steps():
    rng = np.random.default_rng(0)
    places, angles = rng.uniform([0, -0.4], [4, 0.4], (400, 2)), rng.uniform(0, 2 * np.pi, 400)
    forward = np.stack([np.cos(angles), np.sin(angles)], -1)
    env = blind(f"prey.count=400 prey.jump_chance=0 {exactly('long_capture', 4)}")
    state, _ = strike(env, places, forward=points(forward), fast=jnp.zeros(400, bool))
    expected = [captured_in_substeps(*place, velocity, 4) for place, velocity in zip(places, forward, strict=True)]
    assert 150 < sum(expected) < 250 and (~state.swarm.alive != np.array(expected)).mean() < 0.04


def test_any_other_contact_knocks_the_prey_away_and_makes_it_jump():
    env = blind(f"prey.count=3 {STILL_PREY} {exactly('slow_2', 4)}")
    state, step = strike(env, [(2, 0), (2, 0.28), (2, 0.36)], "slow_2")
    assert state.swarm.alive.all()
    expected = [(2 + 0.36 + 0.35, 0), (2 + 0.36 + 0.21, 0.56), (2, 0.36)]
    np.testing.assert_allclose(step.info["prey_position"], expected, atol=1e-4)


def test_of_two_fish_the_first_to_reach_a_prey_eats_it_and_the_last_prey_ends_the_episode():
    env = blind(f"fish.count=2 prey.count=1 {STILL_PREY} {exactly('long_capture', 4)}")
    state = scene(env, [(-2, 0), (1, 0)], [0, 180], prey=[(0, 0)])
    _, step = jax.jit(env.step)(state, action("long_capture", "long_capture"), KEY)
    assert step.info["captured"].tolist() == [0, 1] and step.terminated
    assert np.isnan([step.info[name] for name in ("prey_angle", "prey_distance", "nearest_prey")]).all()


def test_a_prey_that_respawns_does_so_anywhere():
    env = blind(f"prey.count=1 prey.respawn=true {STILL_PREY} {exactly('long_capture', 4)}")
    state = scene(env, prey=[(2, 0)])
    steps = repeats(lambda key: env.step(state, action("long_capture"), key)[1], 500)
    assert steps.info["captured"].all() and not steps.terminated.any()
    assert steps.info["prey_position"].std() == pytest.approx(120.8 / 3**0.5, rel=0.05)
