import json
import shutil

import jax
import numpy as np
import pytest
import xarray
from support import (
    TESTS,
    Rig,
    assert_close,
    assert_resumes_exactly,
    exhaustive,
    game,
    lines,
    slow,
    stored,
    train,
    words,
)

import shoal
from shoal.cli import main
from shoal.contracts.layout import Layout
from shoal.contracts.spaces import ArraySpec
from shoal.ops import trees
from shoal.teams.pool import PastVersions
from shoal.teams.team import Team
from shoal.training import keys

DUEL = game("Duel")
TINY = "net.hidden=[8] num_envs=8 algo.rollout_length=6 eval.episodes=8 eval.every=96"


@pytest.fixture
def duel(trained):
    """Both teams have learnt a little, and `lone` has a narrower network."""
    return trained("ppo", DUEL, f"{TINY} steps=96 teams.lone.net.hidden=[5]")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("teams.a.agents=[0,1] teams.b.agents=[1,2]", "Agent 1 is both in a and in b"),
        ("teams.a.agents=[0] teams.b.agents=[2]", "Agent 1 is in no team"),
        ("teams.a.agents=[0,1] teams.b.agents=[2,3]", "lists agent 3, but the agents are 0 to 2"),
        ("teams.a.agents=[0,1,2] teams.b.agents=[]", "has no agents"),
        ("teams.a/b.agents=[0,1,2]", "cannot be called 'a/b'"),
        ("teams.long.policy=random", "Did you mean 'lone'"),
        ("teams.lone.polcy=random", "Did you mean 'teams.lone.policy'"),
        ("teams=3", "A team has agents"),
        ("teams.lone.policy=random teams.pair.policy=random", "No team learns"),
        ("teams.lone.policy=randon", "There is no run folder 'randon'"),
        ("teams.lone.algo.lr=-1", "For the team lone: Bad value '-1' for algo.lr"),
        ("teams.lone.algo.rollout_length=3", "equally long"),
        ("teams.lone.net.core_size=3", "net.core is none"),
        ("teams.lone.policy=random teams.lone.algo.lr=1", "that team does not learn"),
        ("teams.lone.policy=random selfplay.pool=2", "only one team learns"),
        ("env.declared=false eval.opponent=random", "all agents are in one team"),
        ("selfplay.shared=true", "One policy cannot play both pair and lone"),
        ("selfplay.pool=2 num_envs=6", "num_envs must be a multiple of 4"),
        (f"teams.lone.policy={game('vector')}", "action of shape (2,)"),
        (f"teams.lone.policy={game('fraction')}", "takes integers"),
        (f"eval.opponent={game('branching')}", "must be a JAX function"),
        slow(f"teams.lone.policy={game('three')}", "plays agent 1 chose an illegal action"),
        slow(f"env.continuous=true eval.opponent={game('far')}", "chose an illegal action"),
    ],
)
def test_a_mistake_is_refused_with_its_cause_and_nothing_is_written(settings, message, tmp_path, capsys):
    assert main(["train", "ppo", DUEL, *f"{TINY} devices=1 {settings}".split(), "--out", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_team_sees_its_own_spaces_again():
    image, vector = {"eye": ArraySpec((2, 2), "uint8", 7), "nose": ArraySpec((1,))}, ArraySpec((9,))
    actions = shoal.MultiDiscrete((2,)), shoal.MultiDiscrete((4, 3)), shoal.MultiDiscrete((2,))
    layout = Layout("named", ("a", "b", "c"), (image, vector, image), actions)
    spec = shoal.EnvSpec(3, layout.action, observation=layout.observation, layout=layout)
    raw = {name: {"eye": np.uint8([[0, 3], [7, at]]), "nose": np.float32([at])} for at, name in enumerate("ac")}
    packed = layout.pack_observation(raw | {"b": np.zeros(9)})
    team = Team("t", (0, 2), spec)
    seen = team.view(shoal.TimeStep(packed, np.arange(3), alive=np.ones(3, bool), action_mask=spec.full_mask))
    jax.tree.map(np.testing.assert_array_equal, seen.observation, trees.stack(list(raw.values())))
    assert seen.observation["eye"].dtype == "uint8" and seen.reward.tolist() == [0, 2]
    assert (team.spec.action, seen.action_mask.shape) == (actions[0], (2, 1, 2))
    assert team.placed(np.int32([[5], [6]]), (2,), 0).tolist() == [[5, 0], [0, 0], [6, 0]]


@pytest.mark.slow
def test_each_team_learns_exactly_what_it_would_learn_alone_from_its_own_steps():
    rig = Rig("ppo", DUEL, f"{TINY} teams.lone.algo.lr=0.1 schedule.algo.entropy=[[0,0.3],[99,0.3]]")
    behaviour, steps = rig.collect()
    together = jax.jit(rig.cycle.tell)(rig.state, behaviour, steps)[0].algorithm.sides["lone"]
    side = rig.algorithm.sides[1]
    config = side.algorithm.config
    assert (config.algo.lr, config.algo.entropy, side.algorithm.spec.num_agents) == (0.1, 0.3, 1)
    own = jax.tree.map(lambda leaf: leaf[:, :, 1:2] if leaf.ndim > 2 else leaf, steps._replace(extras={}, carry={}))
    key = jax.random.fold_in(jax.random.fold_in(rig.state.base_keys[keys.Purpose.TELL], 0), 1)
    alone, _ = jax.jit(side.algorithm.tell)(
        rig.learner.sides["lone"], None, own._replace(extras=steps.extras["lone"]), shoal.Clock(key, 0, 0.0)
    )
    assert_close(together, alone)


@pytest.mark.slow
def test_with_a_pool_a_learner_is_told_only_of_the_seats_that_it_played():
    rig = Rig("r2d2", game("Hands"), "selfplay.shared=true selfplay.pool=2 num_envs=8 net.hidden=[4]")
    match, (side,) = rig.algorithm, rig.algorithm.sides
    seats = rig.collect()[0].control.context
    assert seats.seating.tolist() == [0, 1, 2, 2] * 2
    places = match._gathered(side, [np.arange(8), 10 + np.arange(8)], axis=0)
    assert places.tolist() == [0, 2, 3, 11, 12, 13, 4, 6, 7, 15, 16, 17]
    ladder = match._gathered(side, [seats.controls[team].epsilon for team in ("left", "right")], axis=0)
    np.testing.assert_allclose(ladder, np.geomspace(0.4, 0.01, 12), rtol=1e-5)


def test_a_pool_keeps_its_newest_versions_and_draws_only_those():
    def drawn(pool):
        return set(jax.vmap(pool.draw)(jax.random.split(jax.random.PRNGKey(0), 64))["w"].tolist())

    pool, seen = PastVersions.start({"w": np.float32(0)}, 3), []
    for step in range(0, 50, 5):
        pool = pool.add_if_due({"w": np.float32(step)}, step, every=10)
        seen.append(drawn(pool))
    assert [seen[1], seen[2], seen[9]] == [{0}, {0, 10}, {20, 30, 40}]


@pytest.mark.slow
def test_returns_are_each_teams_own_against_fixed_players(duel, capsys):
    (line,) = lines(duel)
    assert "train/return" not in line and line["train/team/pair/return"] == pytest.approx(
        -line["train/team/lone/return"]
    )
    scores = shoal.evaluate(duel, trust=True)
    assert scores["team_returns"] == {team: line[f"eval/team/{team}/return"] for team in ("pair", "lone")}
    assert scores["return"] == line["eval/return"] == pytest.approx(np.mean(scores["returns"]))
    assert scores["team_returns"]["lone"] == pytest.approx(np.mean(scores["returns"][1::2]))

    assert main(["eval", str(duel), f"teams.pair.policy={game('two')}", "env.bonus=1", "--json", "--trust"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert -6 <= scores["return"] == scores["team_returns"]["lone"] < 0
    assert scores["team_returns"]["pair"] == pytest.approx(3 - scores["return"])


@pytest.mark.slow
def test_a_recording_holds_each_networks_activity_where_it_played(duel, tmp_path):
    path = shoal.record(duel, tmp_path / "a.h5", episodes=4, silence="4-7", layers="hidden_0", trust=True)
    with xarray.open_dataset(path) as data:
        assert data.scored[:, 0].values.tolist() == [[1, 0, 1], [0, 1, 0]] * 2
        assert json.loads(data.attrs["teams"]) == {"pair": [0, 2], "lone": [1]}
        for name in ("hidden", "value", "layer.hidden_0"):
            known = np.isfinite(data[name].values).reshape(4, 3, 3, -1).any(-1)
            np.testing.assert_array_equal(known, data.scored.values == 1)
        assert not data.hidden[0, :, 0, 4:].any() and np.isnan(data.hidden[1, :, 1, 5:]).all()
        returns = shoal.evaluate(duel, episodes=4, silence="4-7", trust=True)["returns"]
        np.testing.assert_allclose(data.episode_return, returns)
    assert shoal.principal_components(path, 2, agent=1).loadings.shape == (2, 5)


@pytest.mark.slow
def test_a_loaded_policy_plays_all_teams_or_one(duel):
    whole, pair = shoal.load(duel), shoal.load(duel, team="pair")
    seen = np.float32([[0, 0.5], [1, 0.25], [2, 0.5]])
    logits = whole.act(seen, whole.initial_carry())[2]["logits"]
    np.testing.assert_allclose(logits[::2], pair.act(seen[::2], {})[2]["logits"], atol=1e-7)
    with pytest.raises(shoal.UsageError, match="Did you mean 'lone'"):
        shoal.load(duel, team="long")


@pytest.mark.slow
def test_a_frozen_opponent_stays_as_it_was_and_outlives_its_folder(duel, tmp_path):
    source = shutil.copytree(duel, tmp_path / "source")
    settings = f"{TINY} teams.lone.policy={source}"
    train("ppo", DUEL, f"{settings} steps=192", tmp_path / "whole")
    run = train("ppo", DUEL, f"{settings} steps=96", tmp_path / "halves").path
    shutil.rmtree(source)
    run = run.rename(tmp_path / "moved")
    shoal.resume(run, {"steps": 192}, trust=True)
    assert lines(run) == lines(tmp_path / "whole")
    assert shoal.evaluate(run, trust=True)["return"] == lines(run)[-1]["eval/return"]

    frozen, original = shoal.load(run), shoal.load(duel, team="lone")
    seen = np.float32([[0, 0.5], [1, 0.25], [2, 0.5]])
    logits = frozen.act(seen, frozen.initial_carry())[2]["logits"][1]
    np.testing.assert_allclose(logits, original.act(seen[1:2], {})[2]["logits"][0], atol=1e-7)
    cues = [seen + np.float32([0, cue]) for cue in range(-8, 8)]
    for action, _, extras in (frozen.act(each, frozen.initial_carry()) for each in cues):
        assert action[1] == extras["logits"][1].argmax(), "without a key, a frozen team is greedy too"
    assert len(shoal.report(tmp_path / "moved", tmp_path / "page.html").notes) == 0


@pytest.mark.slow
def test_a_frozen_run_with_other_spaces_is_refused(duel):
    with pytest.raises(shoal.UsageError, match=r"cannot play lone: its observation is .*\(3,\)"):
        shoal.make_algorithm("ppo", DUEL, {"env.width": 3, "teams.lone.policy": duel})


@pytest.mark.slow
def test_scores_leave_out_dropped_episodes_and_the_opponents_info(tmp_path):
    settings = f"{TINY} steps=96 non_finite=drop eval.info=[index] teams.a.agents=[0,1] teams.b.agents=[2]"
    (line,) = train("ppo", game("Fragile"), f"{settings} teams.b.policy=random", tmp_path).metrics
    assert (line["train/team/a/return"], line["eval/index"]) == (3, 0.5)


@pytest.mark.slow
def test_a_stored_script_runs_only_on_trust(tmp_path, monkeypatch):
    monkeypatch.delenv("SHOAL_TRUST", raising=False)
    run = train("ppo", "pgx/kuhn_poker", f"{TINY} steps=1 teams.player_1.policy={game('zero')}", tmp_path / "a").path
    for command in (shoal.load, shoal.evaluate, shoal.resume):
        with pytest.raises(shoal.UsageError, match=r"teams\.player_1\.policy=.*--trust"):
            command(run)
    assert shoal.load(run, team="player_0").spec.num_agents == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("rec_mappo", "steps=3e4 devices=2 selfplay.pool=2"),
        ("masac", "env.continuous=true steps=12e3 selfplay.pool=2 algo.warmup_steps=500 algo.initial_alpha=0.1"),
        exhaustive("r2d2", "steps=2e4 teams.lone.net.core=gru"),
        ("es", "steps=1e4 algo.normalise_observations=true teams.lone.algo.population=32 teams.pair.algo.episodes=2"),
        exhaustive("erl_es", "env.continuous=true steps=600 algo.updates=64 algo.buffer_size=1000 selfplay.pool=2"),
    ],
)
def test_every_family_teaches_both_teams_their_best_action(algorithm, settings, tmp_path):
    last = train(algorithm, DUEL, f"eval.every=1e6 eval.episodes=256 {settings}", tmp_path).metrics[-1]
    assert min(last["eval/team/pair/return"], last["eval/team/lone/return"]) > 2.2, "the best is 3, and chance 0"


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "settings"), [("rec_ppo", TINY), ("es", "algo.population=8 eval.every=96")])
def test_self_play_with_a_pool_resumes_exactly(algorithm, settings, tmp_path):
    settings = f"{settings} selfplay.pool=2 selfplay.every=60 tuned=false"
    train(algorithm, "pgx/kuhn_poker", f"{settings} steps=384", tmp_path / "whole")
    assert_resumes_exactly(tmp_path / "whole", tmp_path / "copy")
    assert stored(tmp_path / "whole", "state")["algorithm.pool.added"] > 2
    for line in lines(tmp_path / "whole") if algorithm == "rec_ppo" else ():
        assert line["train/team/player_0/return"] == pytest.approx(-line["train/team/player_1/return"])


@pytest.mark.slow
def test_seeds_and_a_sweep_of_teams_keep_their_own_copies_of_an_opponent(duel, tmp_path):
    source = shutil.copytree(duel, tmp_path / "source")
    settings = words(f"{TINY} steps=96 devices=1 num_seeds=2 eval.absolute_episodes=0 teams.lone.policy={source}")
    result = shoal.sweep("ppo", DUEL, settings, {"algo.lr": [1e-9, 0.05]}, out=tmp_path / "sweep", fresh_seeds=0)
    shutil.rmtree(source)
    assert result.summary["values"] == {"algo.lr": 0.05}
    seed = shutil.move(tmp_path / "sweep/trial-1/seed-1", tmp_path / "seed")
    assert shoal.evaluate(seed, trust=True)["return"] == lines(seed)[-1]["eval/return"]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["jaxmarl/MPE_simple_tag_v3", "pettingzoo/mpe2.simple_tag_v3"])
def test_both_suites_part_tag_alike_and_an_old_run_keeps_its_one_team(task):
    match = shoal.make_algorithm("ff_mappo", task)
    assert match.spec.teams == {"adversary": (0, 1, 2), "agent": (3,)}
    assert [side.algorithm.spec.observation.shape for side in match.sides] == [(16,), (14,)]
    old = {"init.run": TESTS / "fixtures/v1/tag"}
    for settings in (old, {"conventions": 1}, {"env.team_reward": True}, {"teams.all.agents": [0, 1, 2, 3]}):
        assert isinstance(shoal.make_algorithm("ff_mappo", task, settings), shoal.PPO)
