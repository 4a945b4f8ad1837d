"""Grids, searches and populations."""

import csv
import json
import os
import random
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from families import FAMILIES, ON_PYTHON
from support import (
    QUIET,
    TESTS,
    TRIVIAL,
    assert_close_weights,
    assert_same_run,
    cli,
    exhaustive,
    in_browser,
    in_ci,
    lines,
    sim,
    start,
    toy,
    train,
    wait_until,
    words,
)
from trivial import Trivial

import shoal
from shoal.analysis import sweep_page
from shoal.cli import main
from shoal.settings import axes
from shoal.storage.checkpoints import Checkpoint
from shoal.storage.run import RunFolder
from shoal.storage.sweeps import Copy, Sweep, SweepFolder, Trial
from shoal.support import imports
from shoal.support.errors import TooLarge
from shoal.sweeps import pbt
from shoal.training.machine import memory
from shoal.training.machine.placement import Placement
from shoal.training.trainer import Trainer

DRAWN = "eval.episodes=32 eval.greedy=false"
"""Actions are drawn, so a score rises with the rate."""
KILLS = int(os.environ.get("SHOAL_KILLS", 1))


def sweep(algorithm, env, settings, vary, out, **options):
    return shoal.sweep(algorithm, env, words(f"{QUIET} {settings}"), vary, out=out, **{"fresh_seeds": 0} | options)


def trivial(settings, vary, out, **options):
    return sweep(TRIVIAL, toy("Cue"), f"{DRAWN} {settings}", vary, out, **options)


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def loads(monkeypatch):
    """The placement of each group of seeds that is trained."""
    seen, load = [], Trainer.load
    monkeypatch.setattr(Trainer, "load", lambda self, *arguments: seen.append(arguments[0]) or load(self, *arguments))
    return seen


@pytest.fixture(autouse=True)
def _figures_only_if_marked(request, monkeypatch):
    if not request.node.get_closest_marker("pictures"):
        monkeypatch.setattr(sweep_page, "sections", lambda *_: [])


class Mixed(Trivial):
    """It has two more numbers. `early` is read before anything is traced, and so is compiled in."""

    class Settings(Trivial.Settings):
        early: float = 0.0
        late: float = 0.0

    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.early = self.settings.early

    def tell(self, state, behaviour, steps, clock):
        state, _ = super().tell(state, behaviour, steps, clock)
        return state, {"early": self.early, "late": self.settings.late}


@pytest.mark.slow
@pytest.mark.pictures
def test_a_grid_and_all_that_can_be_done_with_its_folder(tmp_path, monkeypatch):
    vary = {"algo.lr": [1e-3, 2.0], "algo.late": np.array([0, 0.01])}
    settings = f"{DRAWN} steps=32 eval.every=16 devices=2 eval.absolute_episodes=16"
    grid = sweep(Mixed, toy("Cue"), settings, vary, tmp_path / "grid", fresh_seeds=4)
    check_that_it_found_the_rate_that_learns_and_scored_it_on_fresh_seeds(grid)
    check_that_the_page_and_the_other_commands_take_the_folder(grid, tmp_path)
    check_that_best_yaml_trains_the_winner_again(grid, tmp_path / "again", monkeypatch)


def check_that_it_found_the_rate_that_learns_and_scored_it_on_fresh_seeds(grid):
    table, best = rows(grid.path / "trials.csv"), grid.summary
    assert [(row["algo.lr"], row["algo.late"]) for row in table] == [
        (rate, late) for rate in ("0.001", "2.0") for late in ("0.0", "0.01")
    ]
    assert [float(row["score"]) for row in table] == [
        lines(grid.path / f"trial-{n}")[-1]["eval/return"] for n in range(4)
    ]
    assert best["values"]["algo.lr"] == 2 and best["fresh_seeds"] == [1, 2, 3, 4]
    fresh = [lines(grid.path / f"retrained-{best['trial']}/seed-{seed}")[-1]["eval/return"] for seed in (1, 2, 3, 4)]
    assert best["fresh_scores"] == fresh and best["score"] == pytest.approx(np.mean(fresh))
    assert shoal.evaluate(grid.path / "trial-1")["return"] == float(table[1]["score"])


def check_that_the_page_and_the_other_commands_take_the_folder(grid, scratch):
    title, text, widths = in_browser(grid.path / "report.html", scratch)
    assert title.startswith("A grid of 4 points") and "Fresh seeds" in text and len(widths) == 3 and min(widths) > 500
    assert shoal.resume(grid.path) == grid and "already complete" in cli("resume", grid.path).err
    report = shoal.report(grid.path, scratch / "a.html", baseline=grid.path / "trial-0", export=scratch)
    assert ">0.001<" in (figure := (scratch / "settings.svg").read_text()) and "mathdefault" not in figure
    assert [row["seeds"] for row in report.tables["Final scores"]] == ["1"] * 4 and "Trials" in report.tables
    (against,) = {row["against"] for row in report.tables["Probability of improvement"]}
    assert against.endswith("algo.late=0.0 algo.lr=0.001")


def check_that_best_yaml_trains_the_winner_again(grid, out, monkeypatch):
    again, trial = shoal.train(config=grid.path / "best.yaml", out=out), f"trial-{grid.summary['trial']}"
    assert RunFolder(again.path).settings() == RunFolder(grid.path / trial).settings()
    assert_close_weights(again.path, grid.path / trial)
    assert "time_limit" not in (grid.path / "best.yaml").read_text(), "another environment would be cut short"
    monkeypatch.delenv("SHOAL_TRUST")
    for command in (lambda: shoal.train(config=grid.path / "best.yaml"), lambda: shoal.resume(grid.path)):
        with pytest.raises(shoal.UsageError, match="--trust"):
            command()


def test_code_in_any_part_of_a_stored_sweep_needs_trust(tmp_path, monkeypatch):
    monkeypatch.delenv("SHOAL_TRUST")
    folder = SweepFolder(shutil.copytree(TESTS / "fixtures/sweep-v1", tmp_path / "sweep"))
    record = folder.load()
    record.copies[-1].values["algo.optimiser"] = "optax:sgd"
    folder.save(record)
    with pytest.raises(shoal.UsageError, match="--trust"):
        shoal.resume(folder.path)


@pytest.mark.slow
def test_a_repeated_command_trusts_only_the_code_that_it_names(tmp_path, monkeypatch):
    def again():
        trivial("steps=8", {"algo.lr": [0.1]}, tmp_path, resume=True)

    monkeypatch.delenv("SHOAL_TRUST")
    again(), again()
    record = SweepFolder(tmp_path).load()
    record.trials[0].values["algo.optimiser"] = "optax:sgd"
    SweepFolder(tmp_path).save(record)
    with pytest.raises(shoal.UsageError, match=r"code that would be imported and run: algo\.optimiser=optax:sgd\. "):
        again()


COUNTS = ("step", "train/critic_updates", "train/actor_updates", "train/updates", "train/rl:0/critic_updates")
VARIED = {
    "ppo": {"algo.lr": [1e-3, 1e-2, 0.03]},
    "sac": {"algo.warmup_steps": [0, 30, 150]},
    "td3": {"algo.warmup_steps": [8, 24], "algo.tau": [0.5]},
    "r2d2": {"algo.updates_per_step": [0.05, 0.3], "algo.warmup_steps": [0, 60]},
    "es": {"algo.sigma": [0.1, 0.3]},
    "erl": {"algo.warmup_generations": [0, 1]},
    "dqn": {"algo.epsilon_steps": [10, 90]},
    "pqn": {"algo.q_lambda": [0.1, 0.9]},
    "mat": {"algo.lr": [1e-3, 1e-2]},
    "hasac": {"algo.warmup_steps": [0, 60]},
    "erl_ga": {"algo.mutation_rate": [0.1, 0.9]},
    "cem_rl": {"algo.warmup_generations": [0, 1]},
    "map_elites": {"algo.line_sigma": [0.05, 0.5]},
    "low_rank_es": {"algo.sigma": [0.1, 0.3]},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*in_ci(["sac", "es"], FAMILIES), "python"])
def test_each_point_equals_its_settings_trained_alone(name, tmp_path):
    """Points train at once, with masks for turns that some skip, or in turns, or on the host. The rest repeat those."""
    algorithm, env, settings = ON_PYTHON["sac"] if name == "python" else FAMILIES[name]
    vary = VARIED.get(name, VARIED["td3"])
    settings = " ".join(word for word in settings.split() if word.partition("=")[0] not in vary)
    settings += " steps=96 eval.every=48"
    for trial in sweep(algorithm, env, settings, vary, tmp_path / "sweep").trials:
        own, path = " ".join(f"{key}={trial[key]}" for key in vary), tmp_path / f"sweep/trial-{trial['trial']}"
        alone = train(algorithm, env, f"{settings} {own}", tmp_path / f"alone-{trial['trial']}").path
        ours, theirs = ([[line.get(name) for name in COUNTS] for line in lines(run)] for run in (path, alone))
        assert ours == theirs
        assert_close_weights(path, alone)


@pytest.mark.slow
def test_numbers_share_a_program_and_shapes_follow_one_another(tmp_path, loads):
    result = trivial("steps=8 num_seeds=2 devices=2", {"algo.lr": [0.1, 0.2], "net.hidden": [[], [2]]}, tmp_path)
    assert loads == [Placement(devices=2, seeds=4)] * 2
    assert shoal.load(tmp_path / "trial-3/seed-1").params["actor"]["head"]["kernel"].shape == (2, 3)
    seeds = shoal.resume(tmp_path / "trial-2").seeds
    assert result.trials[2]["score"] == np.mean([seed.metrics[-1]["eval/return"] for seed in seeds])
    assert [(line["trial"], line["seed"]) for line in result.metrics] == [(n // 2, n % 2) for n in range(8)]
    methods = {
        row["method"]: row["seeds"] for row in shoal.report(tmp_path, tmp_path / "a.html").tables["Final scores"]
    }
    assert [seeds for method, seeds in methods.items() if method.endswith("algo.lr=0.1 net.hidden=[2]")] == ["2"]


@pytest.mark.slow
def test_a_coefficient_that_an_algorithm_compiles_in_gets_programs_of_its_own(tmp_path, loads):
    result = sweep(
        Mixed, toy("Cue"), "net.hidden=[] steps=8", {"algo.early": [0.25, 0.5], "algo.late": [1, 2]}, tmp_path
    )
    seen = [(line["train/early"], line["train/late"]) for line in result.metrics]
    assert seen == [(0.25, 1), (0.25, 2), (0.5, 1), (0.5, 2)] and len(loads) == 2


@pytest.mark.slow
def test_what_does_not_fit_in_memory_is_split(tmp_path, loads, monkeypatch):
    def check_state(shapes, replay, saved, devices, seeds):
        if seeds > 2:
            raise TooLarge

    monkeypatch.setattr(memory, "check_state", check_state)
    result = trivial("steps=8", {"algo.lr": [0.1, 0.2, 0.3, 0.4]}, tmp_path)
    assert [each.seeds for each in loads] == [2, 2] and {trial["status"] for trial in result.trials} == {"done"}


@pytest.mark.slow
def test_a_trial_that_diverges_fails_alone(tmp_path):
    arguments = ["sweep", TRIVIAL, toy("Cue"), *f"{QUIET} {DRAWN} steps=16".split(), "--json"]
    status, printed, _ = cli(*arguments, "--vary", "algo.lr=[1e30,0.1]", "--fresh-seeds", 0, "--out", tmp_path)
    failed, done = json.loads(printed)["trials"]
    assert (status, failed["status"], done["status"], done["step"]) == (0, "failed", "done", 16)
    assert "non-finite" in failed["cause"]


class Idle(Trivial):
    """It learns nothing, and so takes any observation."""

    def tell(self, state, behaviour, steps, clock):
        return state, {}


class Other(Idle):
    defaults = Idle.defaults | {"algo.lr": 0.2}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [exhaustive(0), 1])
def test_a_trial_whose_environment_crashes_fails_alone(workers, tmp_path):
    settings = f"steps=64 eval.every=32 eval.episodes=1 env.time_limit=2 env.fault=raise workers={workers}"
    result = sweep(Idle, sim("Awkward"), settings, {"env.at": [3, 24, 999], "algo.lr": [0.1, 0.2]}, tmp_path)
    assert [trial["status"] for trial in result.trials] == ["failed"] * 4 + ["done"] * 2
    assert all("the pump burst" in row["cause"] for row in rows(tmp_path / "trials.csv")[:4])
    assert [trial["step"] for trial in result.trials[2:]] == [32, 32, 64, 64]


@pytest.mark.slow
def test_if_every_trial_fails_that_is_an_error_and_a_resume_tries_them_again(tmp_path):
    with pytest.raises(shoal.TrainingError, match=r"No trial ended.*non-finite"):
        trivial("steps=16", {"algo.lr": [1e30, 2e30]}, tmp_path)
    status, _, message = cli("resume", tmp_path)
    assert status == 1 and "trial-1 failed" in message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Say what to vary"),
        ("--vary algo.lr", "KEY=VALUES"),
        ("--vary algo.lr=[0.1] --vary algo.lr=[0.2]", "once for each key"),
        ("--vary algo.lrr=[0.1]", "Did you mean 'algo.lr'"),
        ("--vary env.wind=[1,2]", "env.wind"),
        ("--vary algo.lr=[]", "is empty"),
        ("--vary algo.lr=0.1,0.2", "Write a list"),
        ("--vary algo.lr=[0.1,1e-1]", "twice"),
        ("--vary algo.lr=[0.1,0.2", "not valid YAML"),
        ("--vary algo.lr=[0.1,-1]", "With algo.lr=-1: Bad value"),
        ("--vary algo.lr=[0.1] algo.lr=0.2", "both set and varied"),
        ("--vary algo.lr=[0.1] schedule.algo.lr=[[0,1]]", "replaces it"),
        ("--vary net.core_size=[4,8]", "no effect"),
        ("--vary devices=[1,2]", "cannot be varied"),
        ("--vary algo.lr=0.1..0.2", "needs --trials"),
        ("--vary algo.lr=0.2..0.1 --trials 4", "reversed"),
        ("--vary algo.lr=0.1..0.1 --trials 4", "empty"),
        ("--vary algo.lr=0...2 --trials 4", "Write a list"),
        ("--vary algo.lr=log:0..1 --trials 4", "above 0"),
        ("--vary algo.lr=log:1..inf --trials 4", "Write a list"),
        ("--vary algo.gamma=0.5..1.001 --trials 1", "less than or equal to 1"),
        ("--vary algo.epochs=1..2.5 --trials 2", "algo.epochs"),
        ("--vary algo.epochs=1..3 --trials 4", "only 3 points"),
        ("--vary algo.lr=0.1..1 --trials 0", "from 1 to 1,024"),
        ("--vary algo.lr=0.1..1 --trials 4 --pbt 4", "only one"),
        ("--vary algo.lr=0.1..1 --pbt 1", "from 2 to"),
        ("--vary algo.epochs=1..3 --pbt 4", "only float algo.*"),
        ("--vary algo.lr=0.1..1 --pbt 4 num_seeds=2", "one seed"),
        ("--vary algo.lr=0.1..1 --pbt 4 eval.every=1e9", "Set eval.every"),
        (f"--vary seed=[{','.join(map(str, range(600)))}] --vary algo.lr=[1,2]", "at most 1,024"),
        ("--vary algo.lr=[0.1,0.2] algo.rollout_length=1e9 num_envs=1000", "memory is free"),
    ],
    ids=lambda text: text[:50],
)
def test_a_mistake_is_refused_with_nothing_written(arguments, message, tmp_path, capsys):
    assert main(["sweep", "ppo", toy("Cue"), *arguments.split(), "--out", str(tmp_path / "new/sweep")]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_sweep_overwrites_nothing_and_resumes_only_as_it_began(tmp_path):
    stored = shutil.copytree(TESTS / "fixtures/sweep-v1", tmp_path / "sweep")
    (tmp_path / "best.yaml").write_text("mine")
    for out, options, message in (
        (tmp_path, {}, "holds best.yaml"),
        (stored, {}, "holds a sweep"),
        (stored / "trial-0", {}, "holds a run"),
        (stored, {"resume": True}, r"steps was 64.*--vary algo.lr was"),
    ):
        with pytest.raises(shoal.UsageError, match=message):
            trivial("", {"algo.lr": [0.1]}, out, **options)
    for command, message in (
        (lambda out: shoal.resume(out, {"steps": 1000}), "cannot change"),
        (shoal.evaluate, "Name one of its trials"),
        (lambda out: shoal.train(out=out), "holds a sweep"),
    ):
        with pytest.raises(shoal.UsageError, match=message):
            command(stored)


def test_ranges_cover_their_values_evenly():
    shares = (np.arange(6000) + 0.5) / 6000
    assert (
        np.unique([axes.read("a", "-1..1").at(share) for share in shares], return_counts=True)[1].tolist() == [2000] * 3
    )
    decades = np.floor(np.log10([axes.read("a", "log:1e-4..1e-1").at(share) for share in shares]))
    assert np.unique(decades, return_counts=True)[1].tolist() == [2000] * 3
    assert len({axes.read("a", "0.999..0.9999").at(share) for share in shares}) == 6000


@pytest.mark.slow
def test_trials_that_have_not_begun_keep_the_defaults_that_the_sweep_began_with(tmp_path, monkeypatch):
    def interrupt(line):
        raise KeyboardInterrupt

    request = (Idle, toy("Cue"), "steps=8", {"checkpoint.keep": [2, 3]}, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        sweep(*request, on_metrics=interrupt)
    monkeypatch.setattr(Idle, "defaults", Idle.defaults | {"algo.lr": 0.5})
    assert shoal.make_algorithm(Idle, toy("Cue")).settings.lr == 0.5
    shoal.resume(tmp_path)
    assert RunFolder(tmp_path / "trial-1").settings()["algo.lr"] == 0.1


@pytest.mark.slow
def test_each_algorithm_of_a_sweep_keeps_its_own_defaults(tmp_path, monkeypatch):
    def interrupt_the_second(line):
        if line["trial"] == 1 and RunFolder(tmp_path / "trial-1").exists():
            raise KeyboardInterrupt

    algorithms = [imports.reference_to(Idle), imports.reference_to(Other)]
    with pytest.raises(KeyboardInterrupt):
        sweep(
            None,
            toy("Cue"),
            "steps=16 eval.every=8",
            {"algorithm": algorithms},
            tmp_path,
            on_metrics=interrupt_the_second,
        )
    for kind in (Idle, Other):
        monkeypatch.setattr(kind, "defaults", kind.defaults | {"algo.lr": 0.5})
    assert [trial["status"] for trial in shoal.resume(tmp_path).trials] == ["done", "done"]
    assert [RunFolder(tmp_path / f"trial-{number}").settings()["algo.lr"] for number in (0, 1)] == [0.1, 0.2]


@pytest.mark.slow
def test_a_search_finds_the_few_rates_that_learn_stops_poor_trials_and_can_grow(tmp_path):
    import optuna

    request = ("steps=64 eval.every=16", {"algo.lr": "log:1e-22..3"}, tmp_path / "a?b")
    first = trivial(*request, trials=16)
    assert first.summary["when_chosen"] > 4.5
    more = trivial(*request, trials=24, resume=True)
    assert more.trials[:16] == first.trials and len({trial["algo.lr"] for trial in more.trials}) == 24
    assert {trial["step"] for trial in more.trials if trial["status"] == "stopped"} <= {16, 32}
    learnt = [trial["algo.lr"] > 3e-2 for trial in more.trials]
    assert sum(learnt[:16]) <= 2 and sum(learnt[16:]) >= 2, "TPE prefers what has worked"
    assert any(trial["status"] == "stopped" for trial in more.trials)
    shutil.copy(more.path / "optuna.db", tmp_path)
    study = optuna.load_study(study_name="sweep", storage=f"sqlite:///{tmp_path}/optuna.db")
    assert [(trial.params["algo.lr"], trial.value) for trial in study.trials] == [
        (trial["algo.lr"], trial["score"]) for trial in more.trials
    ]


def population(scores):
    trials = [Trial(number, {"algo.lr": 2.0**number}, score=score) for number, score in enumerate(scores)]
    return Sweep("pbt", len(trials), 0, {}, {"algo.lr": axes.read("", "1.0..512")}, {"seed": 0}, trials)


def test_the_worst_fifth_copies_the_best_fifth_within_the_range():
    members = population([5, None, 0, 4, 3, 6, 2, 1, 9, 8])
    copies = [copy for step in range(200) for copy in pbt.exploit(members, members.trials, step)]
    assert {(copy.trial, copy.source) for copy in copies} == {(1, 8), (1, 9), (2, 8), (2, 9)} and len(copies) == 400
    factors = {
        source: [copy.values["algo.lr"] / 2**source for copy in copies if copy.source == source] for source in (8, 9)
    }
    assert [min(factors[8]), max(factors[8]), max(factors[9])] == pytest.approx([0.8, 1.2, 1], abs=0.01)
    tied = population([1] * 10)
    assert not pbt.exploit(tied, tied.trials, 1)


def test_the_winners_ancestors_become_a_schedule():
    members = population([0] * 4)
    members.copies = [Copy(10, 1, 2, {"algo.lr": 5}), Copy(20, 0, 1, {"algo.lr": 6}), Copy(30, 1, 3, {"algo.lr": 7})]
    assert pbt.as_schedules(members, members.trials[0]) == {
        "seed": 2,
        "algo.lr": 4,
        "schedule.algo.lr": [[0, 4], [9, 4], [10, 5], [19, 5], [20, 6]],
    }
    members.resolved["algo.lr_decay"] = True
    assert pbt.as_schedules(members, members.trials[0])["algo.lr_decay"], "the schedule is decayed as the members were"


@pytest.mark.slow
def test_a_population_ends_with_most_members_solving_the_task(tmp_path, monkeypatch):
    settings = "steps=128 eval.every=16 checkpoint.keep=10"
    result = trivial(settings, {"algo.lr": "log:1e-10..3"}, tmp_path, pbt=8, fresh_seeds=1)
    assert sum(trial.values["algo.lr"] > 1e-2 for trial in SweepFolder(tmp_path).load().trials) <= 2
    assert sum(trial["score"] > 4.5 for trial in result.trials) >= 6 and result.summary["score"] > 4.5
    last = rows(tmp_path / "copies.csv")[-1]
    copier, copied = (tmp_path / f"trial-{last[column]}" for column in ("trial", "copied"))
    assert RunFolder(copier).settings()["algo.lr"] == float(last["algo.lr"])
    step = int(last["step"])
    ours, theirs = (Checkpoint(run, step).arrays("state") for run in (copier, copied))
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours if name.startswith("algorithm."))
    assert not np.array_equal(ours["roots"], theirs["roots"])
    logged = next(line["eval/return"] for line in lines(copier) if line["step"] == step)
    assert shoal.evaluate(copier, checkpoint=step)["return"] == logged
    monkeypatch.undo()  # The figures are drawn.
    assert {row["seeds"] for row in shoal.report(tmp_path, tmp_path / "a.html").tables["Final scores"]} == {"1"}
    assert "Each setting&#39;s path" in (tmp_path / "a.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_", "key"),
    [
        exhaustive(FAMILIES["r2d2"], "algo.lr"),
        exhaustive(FAMILIES["erl"], "algo.sigma"),
        (FAMILIES["es"], "algo.sigma"),
        (ON_PYTHON["sac"], "algo.tau"),
    ],
    ids=["r2d2", "erl", "es", "python"],
)
def test_other_families_train_as_populations(request_, key, tmp_path):
    algorithm, env, settings = request_
    result = sweep(algorithm, env, f"{settings} steps=300 eval.every=100", {key: "0.01..0.5"}, tmp_path, pbt=3)
    assert all(trial["status"] == "done" and trial["step"] >= 300 for trial in result.trials)
    assert rows(tmp_path / "copies.csv")


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        "--vary algo.lr=[0.01,0.1,0.2,1e30]",
        "--vary algo.lr=log:1e-3..1 --pbt 4",
        "--vary algo.lr=log:1e-3..1 --trials 10",
    ],
    ids=["grid", "pbt", "search"],
)
def test_kills_at_random_moments_change_nothing(method, tmp_path):
    settings = f"{QUIET} {DRAWN} steps={64 * KILLS + 64} eval.every=16 checkpoint.keep=1 --fresh-seeds 1"
    command, rng = ["sweep", TRIVIAL, toy("Cue"), *f"{settings} {method}".split(), "--out"], random.Random(method)
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    assert main([*command, str(whole)]) == 0

    def progress():
        return sum(path.stat().st_size for path in killed.glob("*/metrics.jsonl"))

    for _ in range(KILLS):
        reached, process = progress(), start(*command, killed, "--resume")
        wait_until(lambda reached=reached: progress() > reached, process)
        time.sleep(rng.uniform(0, 0.3))
        process.kill()
        process.communicate()
        assert not (killed / "report.html").exists()
    result = shoal.resume(killed)
    for name in {"trials.csv", "copies.csv", "best.yaml"} & {path.name for path in whole.iterdir()}:
        assert (killed / name).read_text() == (whole / name).read_text()
    for trial in result.trials:
        ours, theirs = (folder / f"trial-{trial['trial']}" for folder in (killed, whole))
        assert_same_run(ours, theirs) if trial["status"] == "done" else np.testing.assert_equal(
            lines(ours), lines(theirs)
        )


@pytest.mark.slow
@pytest.mark.parametrize("renamed", ["32.replaced-tmp", "32"])
def test_a_kill_while_a_copy_replaces_a_checkpoint_changes_nothing(renamed, tmp_path, monkeypatch):
    request = ("steps=48 eval.every=16 checkpoint.keep=1", {"algo.lr": "log:1e-3..1"})
    whole, rename = trivial(*request, tmp_path / "whole", pbt=4).path, Path.rename

    def rename_and_die(path, target):
        rename(path, target)
        if target.name == renamed and target.with_name("32.replaced-tmp").exists():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename_and_die)
        trivial(*request, tmp_path / "killed", pbt=4)
    for number in range(len(shoal.resume(tmp_path / "killed").trials)):
        assert_same_run(tmp_path / f"killed/trial-{number}", whole / f"trial-{number}")
