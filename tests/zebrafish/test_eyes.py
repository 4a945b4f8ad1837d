import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from tank import KEY, action, play, points, repeats, scene, world

import shoal
from shoal.zebrafish import bouts, photons
from shoal.zebrafish.geometry import Vector
from shoal.zebrafish.sediment import Floor, Sediment

EYES = world().facts.eyes


def means(env, state):
    """The first fish's UV and red."""
    return [np.asarray(each[0]) for each in jax.jit(env.senses.mean_photons)(state)]


def toward(degrees, distance, eye=0):
    """A place as an eye of a fish at the origin sees it."""
    side, angle = (1, -1)[eye], np.radians(degrees)
    return distance * np.cos(angle), side * (0.25 + distance * np.sin(angle))


def light(x):
    return np.interp(x, [-51, -49], [0.1, 1])


def test_each_eye_has_42_receptors_from_30_degrees_across_the_midline():
    np.testing.assert_allclose(EYES.red_angles, np.linspace(-30, 133, 42))
    spacing = np.diff(EYES.uv_angles)
    assert len(EYES.uv_angles) == 42 and EYES.uv_angles[0] == -30 and 127.3 < EYES.uv_angles[-1] <= 133
    np.testing.assert_allclose(
        [spacing[0], np.interp(30, EYES.uv_angles[:-1], spacing), spacing[-1]], [2.3, 4, 5.7], 0.01
    )


@pytest.mark.parametrize(("place", "heading"), [((0, 0), 0), ((-47, 3), 100), ((-50.3, 119), 30), ((-124, -120), 250)])
def test_the_background_is_the_sum_of_lit_water_along_each_ray(place, heading):
    env, along = world("prey.count=0"), (np.arange(69_000) + 0.5) / 1000
    uv, _ = means(env, scene(env, place, heading))
    for eye, side in enumerate((1, -1)):
        origin = complex(*place) + 0.25 * np.exp(1j * np.radians(heading + 90 * side))
        ray = origin + along * np.exp(1j * np.radians(heading + side * EYES.uv_angles))[:, None]
        inside = (abs(ray.real) < 125) & (abs(ray.imag) < 125)
        np.testing.assert_allclose(uv[eye], (inside * light(ray.real) * np.exp(-along / 10)).sum(1) / 1000, atol=3e-3)


def test_a_preys_photons_fall_with_distance_as_published():
    env, receptor = world("prey.count=1 eyes.background=0"), 20
    seen = jax.jit(lambda state: env.senses.mean_photons(state)[0][0])
    start = scene(env)
    # Up to 15 mm the prey fills the receptor's 13.26 mrad. Beyond that it covers 200 mrad over its distance.
    for distance, expected in ((2, 14.015), (5, 10.382), (10, 6.297), (20, 1.786), (40, 0.1319), (70, 0)):
        for eye in (0, 1):
            prey = points(toward(EYES.uv_angles[receptor], distance, eye))
            uv = seen(start._replace(swarm=start.swarm._replace(position=prey)))[eye]
            assert uv[receptor] == pytest.approx(expected, rel=2e-3) and (distance < 3 or uv.sum() == uv[receptor])
    between = points(toward(EYES.uv_angles[receptor : receptor + 2].mean(), 10))
    assert not seen(start._replace(swarm=start.swarm._replace(position=between)))[0].any()
    dark = start._replace(fish=start.fish._replace(position=points((-100, 0))))
    prey = points(toward(EYES.uv_angles[receptor], 5)) + points((-100, 0))
    assert seen(dark._replace(swarm=start.swarm._replace(position=prey)))[0, receptor] == pytest.approx(1.038, rel=2e-3)


def test_the_red_channels_see_the_attenuated_floor_on_two_rings_and_nothing_outside():
    env = world()
    red = repeats(lambda key: env.senses.mean_photons(scene(env, (-40, 110), key=key))[1][0], 400).mean(0)
    for ring, radius in enumerate((6, 18.7)):
        x, y = toward(EYES.red_angles, radius)
        np.testing.assert_allclose(red[0, ring], 30 * np.exp(-radius / 10) * light(x - 40) * (y < 15), 0.04)


def test_the_predator_blacks_out_its_extent_on_each_ring_that_its_near_edge_is_inside():
    env = world(task="forage")
    for distance, rings in ((25.3, [0, 0]), (24.9, [0, 1]), (12.6, [0, 1]), (12.2, [1, 1])):
        _, red = means(env, scene(env, predator=toward(60, distance)))
        extent = abs(EYES.red_angles - 60) < np.degrees(np.arcsin(6.4 / distance))
        np.testing.assert_array_equal(red[0] == 0, np.outer(rings, extent))
    unseen = world("predator.visible=false", "forage")
    assert means(unseen, scene(unseen, predator=toward(60, 12)))[1].all()


def test_a_fish_sees_another_from_head_to_tail_and_not_itself():
    env = world("fish.count=2")
    _, red = means(env, scene(env, [(0, 0), (2, 4.25)], [0, 0]))
    hidden = EYES.red_angles[red[0, 0] == 0]
    assert red[1].all() and (np.diff(hidden) < 4).all()
    np.testing.assert_allclose(hidden[[0, -1]], np.degrees(np.arctan2(4, [2.25, -2.35])), atol=4)


@pytest.mark.parametrize(
    "settings", ["", pytest.param("exact=true fish.count=3 eyes.interpolate=true", marks=pytest.mark.slow)]
)
def test_a_mirrored_world_gives_a_mirrored_observation(settings):
    env = world(
        f"arena.size=50 eyes.noise=false predator.chance=1 predator.earliest=0 time_limit=50 {settings}", "forage"
    )

    def both(key):
        actions = jax.random.randint(key, (3, env.spec.num_agents), 0, 21)
        state = shoal.ops.trees.take(play(env, env.reset(key)[0], actions, key)[0], -1)
        image = jax.tree.map(
            lambda part: Vector(part.x, -part.y) if isinstance(part, Vector) else part,
            state,
            is_leaf=lambda part: isinstance(part, Vector),
        )
        image = image._replace(
            fish=image.fish._replace(heading=-state.fish.heading, bout=jnp.asarray(bouts.MIRROR)[state.fish.bout]),
            floor=state.floor._replace(handedness=-state.floor.handedness),
        )
        return env.timestep(state), env.timestep(image), actions[-1]

    original, image, actions = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], repeats(both, 16))
    batch = shoal.ops.Sequences({}, jnp.zeros((1, 16), bool), original, actions, original)
    result = shoal.zebrafish.mirrored(batch, KEY)
    chosen = result.first
    assert 3 < chosen.sum() < 13 and np.isfinite(original.info["predator_distance"]).any()
    assert (image.observation["uv"] != original.observation["uv"]).mean() > 0.3
    for name, expected in shoal.ops.trees.select(chosen, image.observation, original.observation).items():
        np.testing.assert_array_equal(result.before.observation[name], expected)
        np.testing.assert_array_equal(result.after.observation[name], expected)
    np.testing.assert_array_equal(result.action, result.after.observation["bout"].argmax(-1))
    assert [bouts.NAMES[index] for index in bouts.MIRROR[action("burst", "o_bend_left")]] == ["burst", "o_bend_right"]


def test_interpolation_gives_139_angles_from_the_same_counts():
    plain, fine = (world(f"eyes.interpolate={flag}") for flag in ("false", "true"))
    counts, interpolated = (jax.jit(env.reset)(KEY)[1].observation for env in (plain, fine))
    assert interpolated["uv"].shape == (1, 2, 139) and interpolated["red"].shape == (1, 2, 2, 139)
    angles = fine.axis_names["observation.uv"]["uv_degrees"]
    for channel, at, receptors in (("uv", (0, 1), EYES.uv_angles), ("red", (0, 1, 0), EYES.red_angles)):
        shortfall = np.interp(angles, receptors, counts[channel][at]) - interpolated[channel][at]
        assert shortfall.min() > -0.02 and shortfall.max() < 1.02


@pytest.mark.parametrize("settings", ["", pytest.param("exact=true", marks=pytest.mark.slow)])
def test_observed_counts_have_the_variance_of_their_mean_and_are_independent(settings):
    env = world(f"prey.count=0 {settings}")
    state = scene(env, (-46, 0), 90)
    seen = repeats(lambda key: env.senses.observe(state._replace(photon_key=key)), 3000)
    counts = np.concatenate([seen[name].reshape(3000, -1) for name in ("uv", "red")], -1)
    expected = np.concatenate([each.ravel() for each in means(env, state)])
    assert expected.min() < 0.5 and expected.max() > 15
    assert (abs(counts.mean(0) - expected) < 4.5 * np.sqrt(expected / 3000)).all()
    np.testing.assert_allclose(counts.var(0), expected, 0.17)
    assert abs(np.corrcoef(counts.T) - np.eye(252)).max() < 0.1


@pytest.mark.parametrize("mean", [0, 0.05, 1, 3.99, 4, 6, 10, 30, 200])
def test_approximate_counts_are_within_a_third_of_a_percent_of_poissons_distribution(mean):
    levels = (np.arange(200_000) + 0.5) / 200_000
    counts = np.asarray(photons.poisson_quantile(jnp.array(levels), jnp.full(len(levels), float(mean))), int)
    shares = np.bincount(counts, minlength=400) / len(levels)
    assert abs(shares - stats.poisson.pmf(np.arange(400), mean)).sum() / 2 < 0.003
    assert abs(counts - stats.poisson.ppf(levels, mean)).max() <= 1


@pytest.mark.parametrize(("task", "most"), [("forage", 0.002), ("patchy", 0.02)])
def test_the_nearest_prey_give_nearly_all_of_the_preys_photons(task, most):
    quick, exact = (world(f"eyes.background=0 exact={flag}", task) for flag in ("false", "true"))

    def both(key):
        state, _ = quick.reset(key)
        state = state._replace(
            swarm=state.swarm._replace(alive=jax.random.bernoulli(key, 0.95, state.swarm.alive.shape))
        )
        return [env.senses.mean_photons(state)[0] for env in (quick, exact)]

    nearest, every = repeats(both, 1000)
    # A prey's width is the difference of two close angles, which float32 rounds by up to a part in a thousand.
    assert (nearest <= 1.001 * every + 1e-4).all() and (every - nearest).mean() < most
    assert 0.95 < nearest.sum() / every.sum() < 1


@pytest.mark.parametrize("tiled", [False, True])
def test_the_sediment_is_noise_blurred_by_half_a_millimetre_and_new_in_each_episode(tiled):
    places = points([(10, 20), (10.5, 20), (10, 21), (13, 20)])
    values = repeats(lambda key: Sediment().at(Floor.draw(key), places, tiled), 6000)
    np.testing.assert_allclose([values.mean(), values.std()], [30, 6.4], 0.03)
    assert values.min() >= 0 and values.max() <= 60
    # White noise under a Gaussian of deviation s correlates as exp(-d^2 / 4 s^2).
    np.testing.assert_allclose(np.corrcoef(values.T)[0], np.exp(-np.array([0, 0.25, 1, 9])), atol=0.05)
