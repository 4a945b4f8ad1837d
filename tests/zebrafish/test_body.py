import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tank import KEY, STILL_PREY, action, blind, exactly, play, points, repeats, scene

from shoal.zebrafish import bouts, geometry

# Millimetres and degrees, each with its deviation, and their correlation.
PUBLISHED = {
    "short_capture": (1.08, 0.30, 0, 2.7, 0),
    "long_capture": (4.12, 1.04, 0, 6.9, 0),
    "approach": (0.90, 0.33, 0, 2.8, 0),
    "slow_1": (1.42, 0.43, 0, 3.2, 0),
    "slow_2": (2.44, 0.65, 0, 7.8, 0),
    "burst": (7.05, 1.62, 0, 9.1, 0),
    "j_turn": (1.14, 0.39, 25.2, 6.8, 0.46),
    "routine_turn": (2.98, 0.84, 40.8, 10.1, 0.22),
    "high_angle_turn": (2.15, 0.69, 54.1, 9.8, 0.38),
    "long_latency_c_start": (5.47, 1.74, 40.0, 18.9, 0.18),
    "short_latency_c_start": (12.53, 3.55, 63.8, 26.3, 0.36),
    "spot_avoidance_turn": (4.86, 1.37, 93.9, 14.7, 0.20),
    "o_bend": (8.54, 2.42, 134.1, 17.1, 0.04),
}


def test_each_bout_moves_and_turns_the_fish_as_published():
    env = blind(task="empty")
    start, rest = scene(env), action("null", "null")

    def after(bout, key):
        return play(env, start, jnp.append(bout, rest)[:, None], key)[1].info

    info = repeats(lambda key: jax.vmap(after, (0, None))(jnp.arange(21), key), 4000)
    assert len(set(bouts.NAMES)) == env.spec.action.n == 21
    for index, name in enumerate(bouts.NAMES[:-1]):
        (x, y), side = info["position"][:, index, -1, 0].T, -1 if name.endswith("_right") else 1
        distance, sd, turn, turn_sd, correlation = PUBLISHED[name.removesuffix("_left").removesuffix("_right")]
        went, turned = np.hypot(x, y), (side * np.degrees(info["heading"][:, index, -1, 0]) + 90) % 360 - 90
        np.testing.assert_allclose([went.mean(), went.std()], [distance, sd], atol=0.05 * sd, err_msg=name)
        np.testing.assert_allclose([turned.mean(), turned.std()], [turn, turn_sd], atol=0.05 * turn_sd, err_msg=name)
        assert np.corrcoef(went, turned)[0, 1] == pytest.approx(correlation, abs=0.05), name
        np.testing.assert_allclose(side * y, went * np.sin(np.radians(turned)), atol=1e-4)  # It turns first.
        np.testing.assert_allclose(np.hypot(*info["position"][:, index, 0, 0].T), 0.972 * went, rtol=1e-3)
    assert not info["position"][:, -1].any() and not info["heading"][:, -1].any()


def test_a_wall_stops_the_fish_and_costs_two_for_each_step_that_it_is_touched():
    env = blind(f"{exactly('burst', 10)} {exactly('o_bend', 5, 180)} rewards.energy=0", "empty")
    _, steps = play(env, scene(env, (247, 0), 45), action("burst", "null", "burst", "o_bend_left")[:, None])
    np.testing.assert_allclose(steps.info["position"][:3, 0], [[249.8, 2.8]] * 3, atol=1e-3)
    assert steps.reward[:, 0].tolist() == [-2, -2, -2, 0]


def test_energy_pays_for_distance_turn_and_time_and_five_times_as_much_in_a_capture_swim():
    env = blind(f"{exactly('routine_turn', 3, 40)} {exactly('long_capture', 4)} prey.count=0")
    _, steps = play(env, scene(env), action("null", "routine_turn_right", "long_capture")[:, None])
    costs = np.array([2e-5, 6.9e-4 + 6.981e-5 + 2e-5, 5 * (9.2e-4 + 2e-5)])
    np.testing.assert_allclose(steps.reward[:, 0], -10 * costs, rtol=1e-3)
    np.testing.assert_allclose(steps.info["energy"][:, 0], 1 - costs.cumsum(), atol=1e-6)
    np.testing.assert_array_equal(
        steps.observation["body"][:, 0, [1, 3]].T, [steps.info["energy"][:, 0], steps.reward[:, 0]]
    )


def test_a_meal_refills_a_fish_and_a_starved_one_lies_still_until_all_have_starved():
    env = blind(f"fish.count=2 prey.count=2 energy.per_step=0.1 {STILL_PREY} {exactly('short_capture', 1)}")
    state = scene(env, [(0, 0), (0, 20)], [0, 0], prey=[(1.7, 0), (3, 20)])
    _, steps = play(env, state, [action("short_capture", "short_capture")] * 4)
    np.testing.assert_allclose(steps.info["energy"][:, 0], [0.49885, 1, 0.49885, -0.0023], atol=1e-5)
    assert steps.alive[:, 1].tolist() == [True, False, False, False] and steps.terminated.tolist() == [0, 0, 0, 1]
    assert not steps.reward[2:, 1].any() and steps.info["captures"][-1].tolist() == [1, 0]
    assert steps.info["position"][-1, 1, 0] < 2.001


def test_salt_falls_with_the_distance_from_its_source_and_lowers_the_reward():
    env = blind("rewards.energy=0", "forage")
    _, step = jax.jit(env.step)(scene(env)._replace(salt_source=points((30, -40))), action("null"), KEY)
    np.testing.assert_allclose([step.info["salt"][0], step.reward[0]], [np.exp(-1), -0.05 * np.exp(-1)], rtol=1e-5)


def test_fish_and_prey_start_anywhere_but_near_a_wall():
    info = repeats(lambda key: blind().reset(key)[1].info, 2000)
    for places in (info["position"], info["prey_position"]):
        assert 120 < abs(places).max() <= 125 - 4.2
        np.testing.assert_allclose([places.mean(), places.std()], [0, 120.8 / 3**0.5], atol=3)
    assert info["prey_position"].shape[1] == 120 and abs(np.exp(1j * info["heading"]).mean()) < 0.06


def test_the_polynomial_sine_and_cosine_are_right_to_the_rounding_of_the_angle():
    angles = np.linspace(-2 * np.pi, 2 * np.pi, 10001, dtype=np.float32)
    vector = geometry.unit(jnp.asarray(angles))
    np.testing.assert_allclose(vector.x + 1j * vector.y, np.exp(1j * angles.astype(float)), atol=1e-6)
