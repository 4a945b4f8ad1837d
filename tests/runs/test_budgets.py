"""What follows the budget: the decay of a learning rate, and the intervals."""

import jax
import numpy as np
import pytest
from support import TESTS, assert_same_run, cli, contents, lines, stored, toy, train
from trivial import Trivial

import shoal
from shoal.settings import schema
from shoal.setup import extending, requests
from shoal.storage.run import RunFolder


class Decaying(Trivial):
    class Settings(Trivial.Settings, shoal.settings.DecaySettings):
        lr: shoal.settings.Positive = 0.1
        lr_decay: bool = True

    def tell(self, state, behaviour, steps, clock):
        rate = self.settings.lr * self.settings.rate_share(clock.step)
        return jax.tree.map(lambda weight: weight + rate, state), {"rate": shoal.Latest(rate)}


DECAYING = (f"{TESTS / 'runs/test_budgets.py'}:Decaying", toy("Cue"))


def rates(run):
    return [line["train/rate"] for line in lines(run)]


def test_an_extended_run_decays_anew_and_its_settings_repeat_it(copy_of, tmp_path):
    run = copy_of(*DECAYING, "steps=16 eval.every=8")
    shoal.resume(run, {"steps": 32})
    shoal.resume(run, {"steps": 48})
    shares = [1, 1 - 8 / 16, 1 - 16 / 32, 1 - 24 / 32, 1 - 32 / 48, 1 - 40 / 48]
    assert rates(run) == pytest.approx(0.1 * np.array(shares))
    again = shoal.train(config=run / "config.yaml", out=tmp_path / "again").path
    np.testing.assert_equal(stored(again, "policies"), stored(run, "policies"))


def test_a_stored_run_with_another_budget_decays_over_that(trained):
    file = trained(*DECAYING, "steps=16 eval.every=8") / "config.yaml"
    given = requests.gather(None, None, {"steps": 64}, file, trust=True)
    assert shoal.make_algorithm(*DECAYING, given).settings.decay_steps == 64


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        ("algo.decay_steps=24", "algo.decay_steps reaches zero at step 24"),
        ("algo.lr_decay=false schedule.algo.lr=[[0,0.1],[16,0],[99,0]]", "schedule.algo.lr reaches zero at step 16"),
    ],
)
@pytest.mark.slow
def test_an_extension_past_the_end_of_the_users_own_plan_is_refused(plan, cause, copy_of):
    run = copy_of(*DECAYING, f"steps=16 eval.every=8 {plan}")
    before = contents(run)
    status, _, message = cli("resume", run, "steps=32")
    assert status == 2 and cause in message and "init.run=" in message and contents(run) == before


@pytest.mark.slow
def test_an_extension_within_the_users_own_plan_equals_a_longer_run(copy_of, trained):
    run = copy_of(*DECAYING, "steps=16 eval.every=8 algo.decay_steps=24")
    shoal.resume(run, {"steps": 24})
    assert_same_run(run, trained(*DECAYING, "steps=24 eval.every=8"))


@pytest.mark.slow
def test_seeds_are_not_extended_together_once_one_has_been_by_itself(copy_of):
    run = copy_of(*DECAYING, "steps=16 eval.every=8 num_seeds=2")
    shoal.resume(run / "seed-1", {"steps": 24})
    before = contents(run)
    with pytest.raises(shoal.UsageError, match="seed-1 was extended by itself"):
        shoal.resume(run, {"steps": 32})
    assert contents(run) == before


def test_an_algorithm_that_borrows_settings_gets_their_rules():
    class Borrower(Trivial):
        Settings = shoal.algorithms.PPOSettings

    settings = shoal.make_algorithm(Borrower, toy("Cue"), {"algo.lr_decay": True, "steps": 400}).settings
    assert settings.rate_share(100) == 0.75
    with pytest.raises(shoal.UsageError, match="do not divide"):
        shoal.make_algorithm(Borrower, toy("Cue"), {"algo.minibatches": 7})


def test_a_hybrids_decay_follows_a_budget_in_episodes():
    given = {"env.continuous": True, "episodes": 100, "algo.population": 4, "algo.lr_decay": True}
    settings = shoal.make_algorithm("cem_rl", toy("Counter"), given).settings
    # Its episodes take 3 steps of the 200 that they may.
    shares = [settings.rate_share_at(shoal.Clock(None, done, 12.0 * done)) for done in (0, 5, 25, 30)]
    assert shares == pytest.approx([1, 0.8, 0, 0])


@pytest.mark.parametrize(
    ("own", "asked", "replanned"),
    [
        ({}, {}, {}),
        ({"algo.decay_episodes": 100}, {"episodes": 400}, {}),
        ({}, {"episodes": 900}, {"algo.decay_episodes": 900}),
    ],
)
def test_only_a_new_budget_plans_a_hybrids_decay_anew_and_never_the_users_own(own, asked, replanned, tmp_path):
    """With a `decay_episodes` of 0, it is a run of the last release."""
    given = {"env.continuous": True, "env.time_limit": 10, "episodes": 500, "algo.lr_decay": True}
    saved = schema.flat(shoal.make_algorithm("erl_es", toy("Counter"), given).config)
    saved |= {"algo.decay_episodes": 0} | own
    folder = RunFolder(tmp_path)
    folder.create(saved, shoal.EnvSpec(1, shoal.Discrete(2)), {"given": list(own)})
    changes = extending.with_budget(folder, asked, requests.algorithm_class("erl_es").Settings)
    assert {key: value for key, value in changes.items() if "decay_episodes" in key and value} == replanned


@pytest.mark.slow
def test_evaluations_and_checkpoints_follow_a_budget_in_episodes(tmp_path):
    settings = "net.hidden=[] algo.population=4 algo.elites=2 episodes=60 eval.episodes=1 checkpoint.keep=99"
    run = train("es", toy("Counter"), settings, tmp_path).path
    played = [8, 12, 20, 24, 32, 36, 44, 48, 56, 60]  # The first generation of four to reach each multiple of six.
    assert [line["train/episodes"] for line in lines(run)] == played
    assert sorted(int(path.name) for path in run.glob("checkpoints/*")) == [0, *(3 * each for each in played)]
    assert RunFolder(run).settings()["eval.every_episodes"] == 6
