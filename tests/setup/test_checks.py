"""`check` finds what would spoil a result, and so do `train`, `eval` and `record`, since nobody runs `check` first."""

import sys

import gymnasium
import numpy as np
import pytest
import suspects
import xarray
from support import QUIET, lines, toy, train

import shoal
from shoal.cli import main
from shoal.contracts import layout
from shoal.setup import checking

pytestmark = pytest.mark.slow

SMALL = "net.hidden=[4] num_envs=4 algo.rollout_length=8 algo.minibatches=1 algo.epochs=1 eval.episodes=4 steps=32"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A run on each kind of sound environment, to try in a faulty one."""
    return {
        name: train("ppo", f"suspects:{name}", SMALL, tmp_path_factory.mktemp(name)).path
        for name in ("Dice", "JaxDice")
    }


def outcomes(commands, env, settings, run, tmp_path, capsys):
    """Each command's exit status, and all that it printed."""
    env, words = f"suspects:{env}", settings.split()
    arguments = {
        "check": [env, *words],
        "train": ["ppo", env, *f"{QUIET} {SMALL} {settings}".split(), "--out", str(tmp_path / "run")],
        "eval": [str(run), "--env", env, *words],
        "record": [str(run), "--env", env, *words, "--out", str(tmp_path / "a.h5")],
    }
    for command in commands.split():
        yield main([command, *arguments[command]]), "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Dice", "env.fault=stuck", "no legal action at step 2"),
        ("Dice", "env.fault=range", "Correct it, or its space"),
        ("shared", "", "the same environment every time"),
        ("normalised", "", "NormalizeObservation keeps running statistics"),
    ],
)
def test_a_broken_contract_is_refused_by_every_command(env, settings, message, sound, tmp_path, capsys):
    for status, printed in outcomes("check train eval record", env, settings, sound["Dice"], tmp_path, capsys):
        assert status == 2 and message in printed
    assert not list(tmp_path.iterdir())


def test_a_dead_end_in_a_jax_environment_is_an_error_in_every_command(sound, tmp_path, capsys):
    found = list(outcomes("check train eval record", "JaxDice", "env.fault=stuck", sound["JaxDice"], tmp_path, capsys))
    assert [status for status, _ in found] == [2, 2, 1, 1] and all("no legal action" in text for _, text in found)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("algorithm", "settings"), [("ppo", f"{SMALL} steps=3000 eval.every=3000"), ("es", "algo.population=4")]
)
def test_a_dead_end_after_the_first_steps_ends_training(algorithm, settings, tmp_path):
    late = "env.fault=stuck env.at=240 env.length=250 env.time_limit=250"
    with pytest.raises(shoal.TrainingError, match=r"mask of environment \d left an agent no legal action"):
        train(algorithm, "suspects:JaxDice", f"{settings} {late}", tmp_path)


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [("Dice", "env.fault=global", "global random"), ("Dice", "env.fault=seeded", "global random")],
)
def test_episodes_that_will_not_repeat_are_named_by_every_command(env, settings, cause, sound, tmp_path, capsys):
    for status, printed in outcomes("check train eval record", env, settings, sound["Dice"], tmp_path, capsys):
        assert status == 0 and "will not repeat" in printed and cause in printed


def test_trying_an_environment_leaves_the_global_generator_as_it_was():
    np.random.seed(3)
    checking.check("suspects:Dice", {"env.fault": "seeded"})
    assert np.random.random() == np.random.RandomState(3).random()


@pytest.mark.parametrize(
    ("env", "settings", "warning"),
    [
        ("Pennies", "", "agents 0 and 1 oppose each other"),
        ("Pennies", "env.total=3", "agents 0 and 1 oppose each other"),
        ("Duel", "", "agents even and odd oppose each other"),
        ("Dice", "env.fault=endless", "cut episodes at 1,000 steps"),
    ],
)
def test_check_and_train_warn_once(env, settings, warning, tmp_path, capsys):
    for status, printed in outcomes("check train", env, settings, None, tmp_path, capsys):
        assert status == 0 and printed.count(warning) == 1 and "is a sound" not in printed


@pytest.mark.parametrize(
    ("env", "settings", "warning"),
    [
        (toy("Cue"), "env.reward=1e-7", "largest reward so far is 1e-07"),
        (toy("Cue"), "env.unit=1e-7", "observation so far is 1e-07"),
        ("suspects:JaxDice", "env.fault=bytes", "divided by 255, but the largest so far is 1"),
    ],
)
def test_an_odd_scale_is_named(env, settings, warning, tmp_path, capsys):
    train("ppo", env, f"{SMALL} {settings} algo.normalise_observations=false", tmp_path)
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "settings"),
    [("Dice", ""), ("JaxDice", ""), ("Pennies", "env.friendly=true"), ("Dice", "env.fault=endless env.time_limit=9")],
)
def test_a_sound_environment_gets_no_warning(env, settings, tmp_path, capsys):
    for status, printed in outcomes("check train", env, settings, None, tmp_path, capsys):
        assert status == 0 and "Warning" not in printed


@pytest.mark.parametrize("env", ["Pennies", "Duel"])
def test_rewards_that_cancel_are_not_called_zero(env, tmp_path, capsys):
    (_, checked), (_, trained) = outcomes("check train", env, "env.team_reward=true", None, tmp_path, capsys)
    assert "sum to zero" in checked and "every reward was zero" not in checked and "cancels rewards" in trained


def test_a_limit_that_the_environment_undercuts_is_named(capsys):
    assert main(["check", "suspects:Dice", "env.fault=cut", "env.time_limit=50"]) == 0
    assert "truncates episodes itself before env.time_limit=50" in capsys.readouterr().err


def test_check_keeps_to_its_budget_and_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(checking, "BUDGET", checking.BUDGET._replace(seconds=0.3))
    monkeypatch.setattr("shoal.setup.random_play._PROGRESS_SECONDS", 0.1)
    assert main(["check", "suspects:Dice", "env.fault=slow"]) == 0
    printed = capsys.readouterr()
    assert "1 episode(s) had not ended" in printed.out and "Still trying" in printed.err


@pytest.mark.parametrize(("env", "settings"), [("Dice", "workers=1"), ("JaxDice", "")])
def test_info_is_logged_and_picks_the_best_policy(env, settings, tmp_path):
    asked = "eval.info=[lucky,tally.wins,first] eval.metric=first eval.episodes=20 eval.absolute_episodes=2"
    result = train("ppo", f"suspects:{env}", f"{SMALL} {settings} {asked} steps=64", tmp_path / "run")
    line, scores = result.metrics[-1], shoal.evaluate(result.path)
    seen = xarray.open_dataset(shoal.record(result.path, tmp_path / "a.h5")).observation.values
    assert line["eval/tally.wins"] == scores["tally.wins"] == line["eval/return"]
    assert 0 < line["eval/lucky"] == np.mean(np.array(scores["returns"]) > 0) < 1
    assert line["eval/first"] == result.summary["best"]["first"] == seen[:, 0, 0].argmax(-1).mean()
    assert "lucky" in result.summary["absolute"]


def test_each_agents_info_is_averaged(tmp_path):
    line = train("ppo", "suspects:Duel", f"{SMALL} eval.info=[x,odd.x]", tmp_path).metrics[0]
    assert (line["eval/x"], line["eval/odd.x"]) == (2.5, 4)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Dice", "eval.info=[luky]", "Did you mean 'lucky'"),
        ("JaxDice", "eval.info=[luky]", "Did you mean 'lucky'"),
        ("Dice", "eval.info=[name]", "needs numbers"),
        ("Dice", "eval.info=[length]", "shoal uses that name"),
        ("Dice", "eval.metric=lucky", "add eval.info=[lucky]"),
    ],
)
def test_a_bad_info_key_is_refused(env, settings, message, tmp_path, capsys):
    ((status, printed),) = outcomes("train", env, settings, None, tmp_path, capsys)
    assert status == 2 and message in printed and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("algorithm", "env", "share"), [("ppo", "JaxDice", 1 / 3), ("r2d2", "JaxDice", 1 / 3), ("ppo", "Dice", 1 / 6)]
)
def test_episodes_that_meet_nan_can_be_dropped_and_counted(algorithm, env, share, tmp_path):
    own = SMALL if algorithm == "ppo" else "net.hidden=[4] net.core_size=3 num_envs=4 algo.batch_size=2"
    settings = f"{own} env.fault=nan steps=3200 eval.every=3200 eval.episodes=40"
    with pytest.raises(shoal.TrainingError, match="non_finite=drop"):
        train(algorithm, f"suspects:{env}", settings, tmp_path / "stopped")
    line = train(algorithm, f"suspects:{env}", f"{settings} non_finite=drop", tmp_path / "run").metrics[0]
    dropped = line["train/dropped_episodes"]
    assert dropped / (dropped + line["train/episodes"]) == pytest.approx(share, abs=0.06)
    assert line["train/length"] == line["eval/length"] == 6
    returns = shoal.evaluate(tmp_path / "run")["returns"]
    assert returns.count(None) == line["eval/dropped_episodes"] > 0
    assert np.mean([earned for earned in returns if earned is not None]) == line["eval/return"]


class Watching(shoal.PPO):
    def intrinsic_reward(self, state, rollout, clock):
        before, after, carry = rollout.before, rollout.after, rollout.carry["hidden"]
        fresh = ~carry.any((2, 3))
        real = (after.observation == before.observation + 1).all() & (after.reward == -1).all() & ~rollout.action.any()
        marked = (rollout.first[1:] == after.done[:-1]).all() & (fresh | ~rollout.first).all()
        return state, 0.0, {"real": 1.0 * real, "marked": 1.0 * marked, "cut": after.truncated.mean()}


@pytest.mark.parametrize(("env", "settings"), [("JaxTrap", "num_seeds=2"), ("Trap", "")])
def test_the_learner_sees_only_real_steps_of_a_dropped_episode(env, settings, tmp_path):
    own = "net.core=gru net.core_size=3 net.hidden=[] net.post=[4] algo.lr=1e-9"
    run = train(
        Watching, f"suspects:{env}", f"{SMALL} {own} non_finite=drop steps=640 eval.every=640 {settings}", tmp_path
    )
    for line in run.metrics:
        assert (line["train/intrinsic/real"], line["train/length"]) == (1, 3) and line["train/intrinsic/cut"] > 0.2
        assert line["train/intrinsic/marked"] == 1


def test_an_environment_that_always_fails_ends_the_run_even_so(tmp_path):
    with pytest.raises(shoal.TrainingError, match="So did 100 episodes before it"):
        train("ppo", toy("Counter"), f"{SMALL} env.nan_at=1 non_finite=drop", tmp_path)


def test_a_run_that_nan_ended_resumes_by_dropping(tmp_path):
    with pytest.raises(shoal.TrainingError):
        train(
            "ppo",
            toy("Counter"),
            f"{SMALL} env.length=50 env.nan_at=30 steps=200 eval.every=200 checkpoint.every=32",
            tmp_path,
        )
    shoal.resume(tmp_path, {"non_finite": "drop"})
    assert (lines(tmp_path)[-1]["train/dropped_episodes"], lines(tmp_path)[-1]["eval/return"]) == (4, None)


def meddling(trouble):
    class Meddling(gymnasium.ActionWrapper):
        def action(self, action):
            return 5 - action if trouble == "none" else action

        def step(self, action):
            if trouble == "exit":
                sys.exit(0)
            return *super().step(action)[:4], {"distance": np.nan}

        def close(self):
            assert trouble != "close", "the port is gone"

    env = suspects.Dice()
    env.action_masks = lambda: np.ones(6, bool)
    return Meddling(env)


@pytest.mark.parametrize(
    ("trouble", "status", "message"),
    [
        ("exit", 1, "failed at step 1 with SystemExit"),
        ("close", 0, "`close` failed with AssertionError: the port"),
        ("none", 2, "Meddling changes actions"),
    ],
)
def test_an_environment_that_exits_or_fails_to_close_or_renumbers_is_named(trouble, status, message, tmp_path, capsys):
    layout.notice.cache_clear()
    settings = f"{SMALL} steps=1 devices=1 eval.absolute_episodes=0 env.trouble={trouble} eval.info=[distance]".split()
    assert main(["train", "ppo", f"{__file__}:meddling", *settings, "--out", str(tmp_path)]) == status
    assert message in capsys.readouterr().err
