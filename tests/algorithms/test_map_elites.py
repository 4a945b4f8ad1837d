import csv

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from support import TESTS, Rig, lines, toy, train, words

import shoal
from shoal import ops

MAZE = f"{TESTS.parent / 'examples/maze.py'}:Maze"
SQUARE = "algo.descriptors=[x,y] algo.ranges=[[-1,1],[-1,1]] algo.lowest_fitness=-2.1"
KEY = jax.random.PRNGKey(0)


def test_the_archive_matches_a_plain_dictionary():
    archive = ops.Archive.empty({"name": jnp.zeros(())}, ("a", "b"), ((0.0, 1.0), (-2.0, 4.0)), 3)
    rng, elites = np.random.default_rng(0), {}
    for generation in range(8):
        fitness, described = rng.integers(-9, generation - 5, 12).astype("f"), rng.normal(0.5, (0.5, 3), (12, 2))
        fitness[0], fitness[1], described[2, 1] = np.nan, np.inf, np.nan
        names = 100 * generation + np.arange(12.0)
        archive, won = jax.jit(ops.Archive.add)(archive, {"name": names}, fitness, described)
        for name, earned, (a, b) in list(zip(names, fitness, described, strict=True))[3:]:
            cell = 3 * np.digitize(a, [1 / 3, 2 / 3]) + np.digitize(b, [0, 2])
            if cell not in elites or earned > elites[cell][0]:
                elites[cell] = earned, name
        held = {cell: (archive.fitness[cell], archive.weights["name"][cell]) for cell in np.flatnonzero(archive.filled)}
        assert held == elites and set(names[np.asarray(won)]) == {name for _, name in elites.values()} & set(names)
        drawn, counts = np.unique(archive.sample(KEY, 5000)["name"], return_counts=True)
        assert drawn.tolist() == sorted(name for _, name in elites.values()) and counts.std() < 0.1 * counts.mean()


def test_a_child_lies_near_the_line_between_its_parents():
    algorithm = shoal.make_algorithm("map_elites", MAZE, words(SQUARE))
    first, second = np.ones((20_000, 2), "f"), np.tile(np.float32([4, 5]), (20_000, 1))
    children = algorithm.children(first, second, 0.005, KEY)
    along, across = np.array([[0.6, 0.8], [-0.8, 0.6]]) @ np.asarray(children - 1).T
    assert (along.std(), across.std()) == pytest.approx((np.hypot(0.05 * 5, 0.005), 0.005), rel=0.02)
    assert abs(along.mean()) < 0.01


@pytest.mark.slow
def test_descriptors_are_those_of_each_episodes_own_last_step_and_the_metrics_add_up():
    settings = "algo.descriptors=[draw] algo.ranges=[[0,0.8]] algo.cells=4 algo.population=32"
    rig = Rig("map_elites", toy("Counter"), f"{settings} env.length=2 env.other=5")
    episodes = rig.collect()[1]
    draws = np.asarray(episodes.descriptors["draw"])
    assert episodes.returns.tolist() == np.where(draws < 0.5, 2, 5).tolist()
    metrics = rig.iterate().metrics
    assert metrics["coverage"].value == 1
    assert metrics["out_of_range"].total == (draws > 0.8).mean() > 0


class Lottery:
    """One step, which ends anywhere from 0 to 1. It pays 5 and unit Normal noise, whatever is done."""

    spec = shoal.EnvSpec(1, shoal.Discrete(2), 1)

    def reset(self, key):
        return (), shoal.TimeStep(jnp.ones((1, 1)), info={"place": jnp.zeros(())})

    def step(self, state, action, key):
        place, luck = jax.random.split(key)
        reward = 5 + jax.random.normal(luck, (1,))
        return (), shoal.TimeStep(jnp.ones((1, 1)), reward, True, info={"place": jax.random.uniform(place)})


@pytest.mark.slow
@pytest.mark.pictures
def test_the_fitness_that_is_reported_comes_from_fresh_episodes(tmp_path):
    result = train("map_elites", Lottery, "algo.descriptors=[place] algo.ranges=[[0,1]] steps=6400", tmp_path)
    fitness = [float(row["fitness"]) for row in csv.DictReader((tmp_path / "archive.csv").read_text().splitlines())]
    # Every policy is worth 5, and the luckiest of a cell's 400 earned about 8. Each elite plays 32 episodes.
    assert fitness == pytest.approx([5] * 16, abs=4 / np.sqrt(32)) and (tmp_path / "archive.png").stat().st_size
    assert [line["train/qd_score"] for line in result.metrics] == pytest.approx([16 * 5] * 10, abs=4 * np.sqrt(16))


@pytest.fixture
def explored(trained):
    settings = f"{SQUARE} steps=2e6 eval.episodes=1 eval.info=[x,y] algo.normalise_observations=true"
    return trained("map_elites", MAZE, settings)


@pytest.mark.slow
@pytest.mark.optimised
def test_it_finds_the_way_round_the_maze(explored):
    last = lines(explored)[-1]
    assert last["eval/return"] > -0.3 and last["train/coverage"] > 0.6


@pytest.mark.slow
@pytest.mark.optimised
def test_any_cell_does_again_what_the_archive_says(explored, tmp_path):
    run, last = explored, lines(explored)[-1]
    rows = list(csv.DictReader((run / "archive.csv").read_text().splitlines()))
    assert len(rows) == round(256 * last["train/coverage"])
    assert sum(float(row["fitness"]) + 2.1 for row in rows) == pytest.approx(last["train/qd_score"], rel=1e-4)
    for row in rows[:: len(rows) // 2]:
        scores, (i, j) = shoal.evaluate(run, policy=row["policy"]), map(int, row["policy"][5:].split(","))
        stored = [float(row[name]) for name in ("fitness", "info.x", "info.y")]
        assert [scores["return"], scores["x"], scores["y"]] == pytest.approx(stored, abs=1e-3)
        assert (scores["x"], scores["y"]) == pytest.approx(((i - 7.5) / 8, (j - 7.5) / 8), abs=0.064)
    recording = xarray.open_dataset(shoal.record(run, tmp_path / "a.h5", policy=row["policy"]))
    assert recording.attrs["policy"] == row["policy"] and recording["final_info.x"] == pytest.approx(scores["x"])
    for name in ("cell:3", "cell:3,16", "cell:a,b", "cell:-1,2"):
        with pytest.raises(shoal.UsageError, match="from 0 to 15 for each of x, y"):
            shoal.load(run, policy=name)
    with pytest.raises(shoal.UsageError, match="does not keep its archive of step 0"):
        shoal.load(run, 0, "cell:8,8")


@pytest.mark.slow
def test_a_python_environment_gives_the_last_value_of_each_episode(tmp_path):
    settings = "algo.descriptors=[x_position] algo.ranges=[[-1,1]] algo.cells=50 algo.population=6 steps=1"
    run = train(
        "map_elites", "gymnasium/Hopper-v5", f"{settings} eval.episodes=1 env.reset_noise_scale=0", tmp_path
    ).path
    row = next(csv.DictReader((run / "archive.csv").read_text().splitlines()))
    scores = shoal.evaluate(run, {"eval.info": ["x_position"]}, policy=row["policy"])
    assert scores["x_position"] == pytest.approx(float(row["info.x_position"]), abs=1e-3)
    with pytest.raises(shoal.UsageError, match=r"No policy has reached cell:49. The nearest that is filled is cell:"):
        shoal.load(run, policy="cell:49")


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (MAZE, "", "needs keys of the environment's info.* need none: es"),
        (MAZE, "algo.descriptors=[x,y] algo.ranges=[[0,1]]", "a range for each"),
        (MAZE, "algo.descriptors=[x] algo.ranges=[[1,1]]", "from a lower value to a higher"),
        (MAZE, f"{SQUARE} algo.cells=2000", "over 1,000,000"),
        (MAZE, "algo.descriptors=[z] algo.ranges=[[0,1]]", "Unknown descriptor 'z'.* has: x, y.* need none: es"),
        (toy("Match"), "algo.descriptors=[cue.3] algo.ranges=[[0,1]]", r"Unknown descriptor 'cue.3'.* cue \(3,\)"),
        ("zebrafish/hunt", "algo.descriptors=[position] algo.ranges=[[0,1]]", "as in position.0"),
        ("gymnasium/HalfCheetah-v5", "algo.descriptors=[x] algo.ranges=[[0,1]]", "has: x_position"),
    ],
)
def test_a_task_without_the_descriptors_is_refused_and_nothing_is_written(env, settings, message, tmp_path):
    with pytest.raises(shoal.UsageError, match=message):
        train("map_elites", env, settings, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_in_a_game_it_describes_its_own_team_and_refuses_rivals_that_learn(tmp_path):
    settings = "algo.descriptors=[cue] algo.ranges=[[0,3]] algo.population=32 env.time_limit=1 steps=1 eval.episodes=1"
    teams = "teams.we.agents=[1] teams.they.agents=[0,2]"
    run = train("map_elites", toy("Match"), f"{settings} {teams} teams.they.policy=random", tmp_path / "one").path
    rows = list(csv.DictReader((run / "archive.csv").read_text().splitlines()))
    assert sorted(float(row["info.cue"]) for row in rows) == [0, 1, 2, 3], "a mean over all three would have thirds"
    assert shoal.load(run, policy=rows[-1]["policy"], team="we").name == rows[-1]["policy"]
    each = shoal.evaluate(run, {"eval.info": ["cue", "cue.1"]}, episodes=9)
    assert each["cue.1"] == each["cue"]
    with pytest.raises(shoal.UsageError, match="go stale"):
        train("map_elites", toy("Match"), f"{settings} {teams}", tmp_path / "both")


class Plane(gymnasium.Env):
    """Two steps. `place` ends at (-4, 9), `lost` is NaN, and `early` is missing at the end."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, "f"), {"early": 1}

    def step(self, action):
        self.time += 1
        return np.zeros(1, "f"), -1, self.time == 2, False, {"place": [-2 * self.time, 9], "lost": np.nan, "note": "a"}


@pytest.mark.slow
def test_descriptors_that_do_not_suit_the_archive_are_pointed_out(tmp_path, capsys):
    def run(key):
        settings = f"algo.descriptors=[{key}] algo.ranges=[[0,1]] algo.population=2 steps=1 eval.episodes=1"
        return train("map_elites", Plane, f"{settings} eval.info=[place.0,place.1]", tmp_path / key).metrics[-1]

    line, said = run("place.0"), capsys.readouterr().err
    assert (line["eval/place.0"], line["eval/place.1"]) == (-4, 9)
    assert "beyond algo.ranges" in said and "above algo.lowest_fitness" in said
    assert run("lost")["train/coverage"] == 0 and "100% of the children have a NaN" in capsys.readouterr().err
    with pytest.raises(shoal.UsageError, match="must give it at its last step"):
        run("early")
