"""The `shoal` command: argument parsing and printing only. Commands import what they need when they run."""

import argparse
import collections
import gc
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import shoal
from shoal.settings import syntax
from shoal.support import console, process
from shoal.support.console import say
from shoal.support.errors import Interrupted, TrainingError, UsageError, describe

Arguments = argparse.Namespace


def _names_and_settings(words: list[str]) -> tuple[str | None, str | None, dict[str, Any]]:
    names = [word for word in words[:2] if "=" not in word]
    if len(names) == 1:
        raise UsageError(f"Give both an algorithm and an environment, not only '{names[0]}'. `shoal list` names them.")
    algorithm, env = names or (None, None)
    return algorithm, env, syntax.read_words(words[len(names) :])


def _report_result(result: Any) -> None:
    if hasattr(result, "trials"):
        return _report_sweep(result)
    scores = [
        f"{name} return {entry['return']:.4g}"
        for name, entry in result.summary.items()
        if isinstance(entry, dict) and entry.get("return") is not None
    ]
    print(f"{result.path}: {', '.join(scores)}")


def _report_sweep(result: Any) -> None:
    best, statuses = result.summary, collections.Counter(trial["status"] for trial in result.trials)
    basis = f"{len(best['fresh_seeds'])} fresh seed(s)" if best["fresh_seeds"] else "fresh episodes"
    failed = best["fresh_scores"].count(None)
    scores = (
        [f"failed on {failed} of {basis}"] * bool(failed)
        if best["score"] is None
        else [f"{best['score']:.4g} on {basis}"]
    )
    print(f"{result.path}: {', '.join(f'{count} {status}' for status, count in statuses.items())}")
    print(f"Best: trial-{best['trial']}, with {syntax.as_words(best['values'])}")
    print(f"{best['metric']}:", ", ".join([*scores, f"{best['when_chosen']:.4g} when it was chosen"]))
    print(f"See {result.path / 'report.html'}, and train it again with --config {result.path / 'best.yaml'}")


def _sweep(args: Arguments) -> None:
    vary: dict[str, str] = {}
    for word in args.vary:
        key, equals, values = word.partition("=")
        if not (key and equals) or key in vary:
            raise UsageError(f"Give --vary KEY=VALUES once for each key, like algo.lr=[1e-3,3e-3]. Got '{word}'.")
        vary[key] = values
    names = ("out", "trials", "pbt", "fresh_seeds", "config", "resume", "trust")
    with console.diverted():
        result = shoal.sweep(*_names_and_settings(args.words), vary, **{name: getattr(args, name) for name in names})
    if args.json:
        print(json.dumps(syntax.plain({"path": result.path, "best": result.summary, "trials": result.trials})))
    else:
        _report_sweep(result)


def _train(args: Arguments) -> None:
    names = ("config", "out", "resume", "trust", "coordinator", "num_processes", "process_id")
    _report_result(shoal.train(*_names_and_settings(args.words), **{name: getattr(args, name) for name in names}))


def _resume(args: Arguments) -> None:
    _report_result(shoal.resume(args.run, syntax.read_words(args.words), env=args.env, trust=args.trust))


def _trial_options(args: Arguments) -> dict[str, Any]:
    names = ("checkpoint", "policy", "env", "episodes", "seed", "trust")
    return {"settings": syntax.read_words(args.words)} | {name: getattr(args, name) for name in names}


def _intervention(args: Arguments) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in ("silence", "during", "agents", "intervene")}
    for name in ("clamp", "stimulate"):
        options[name] = {}
        for word in getattr(args, name):
            target, _, level = word.rpartition("=")
            if not target or target in options[name]:
                raise UsageError(f"Give --{name} UNITS=LEVEL once for each group, like 3,7=0.5. Got '{word}'.")
            options[name][target] = level
    return options


def _eval(args: Arguments) -> None:
    with console.diverted():  # Whatever an environment prints must not spoil the JSON.
        scores = shoal.evaluate(args.run, **_trial_options(args), **_intervention(args))
    teams = {f"{team}'s return": value for team, value in scores.get("team_returns", {}).items()}
    means = ", ".join(f"{name} {value:.6g}" for name, value in (scores | teams).items() if isinstance(value, float))
    print(json.dumps(scores) if args.json else f"step {scores['step']:,}, {len(scores['returns'])} episodes: {means}")


def _record(args: Arguments) -> None:
    options = _trial_options(args) | _intervention(args)
    with console.diverted():
        path = shoal.record(args.run, args.out, layers=args.layers or (), replay=args.replay, **options)
    print(path)


def _lesion(args: Arguments) -> None:
    options = {name: getattr(args, name) for name in ("controls", "during", "agents")} | _trial_options(args)
    with console.diverted():
        result = shoal.lesion(args.run, args.units, **options)
    if args.json:
        return print(json.dumps(result))
    lesioned, controls = result["lesioned"], result["controls"]

    def compared(mean: float, interval: list[float] | None) -> str:
        spread = ", 95% interval {:.4g} to {:.4g}".format(*interval) if interval else ""
        return f"{mean:.4g}. The lesion differs by {lesioned - mean:+.4g}{spread}."

    print(f"Return without these {len(result['units'])} unit(s): {lesioned:.4g}.")
    print("Intact:", compared(result["intact"], result["interval"]))
    print("Without as many at random:", compared(sum(controls) / len(controls), result["interval_to_controls"]))
    harmful = sum(each <= lesioned for each in controls)
    print(f"{harmful} of {len(controls)} random sets did as much harm or more: p = {result['p_value']:.3g}.")


def _inspect(args: Arguments) -> None:
    from shoal.api.outputs import check_new

    variables = {"decode": args.decode, "event": args.event, "variables": args.variable}
    points = None
    if args.fixed_points:
        check_new(args.out)
        points = shoal.fixed_points(args.fixed_points, args.file, agent=args.agent, trust=args.trust)
    print(shoal.inspect(args.file, args.out, **variables, agent=args.agent, export=args.export, fixed_points=points))


def _print_tables(tables: dict[str, list[dict[str, str]]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    terminal = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 240)
    for title, rows in tables.items():
        table = Table(
            *(Column(name, overflow="fold") for name in rows[0]),
            title=title,
            title_justify="left",
            box=None,
            min_width=30,
        )
        for row in rows:
            table.add_row(*row.values())
        terminal.print(table, "")


def _report(args: Arguments) -> None:
    options = {name: getattr(args, name) for name in ("metric", "export", "marl_eval", "baseline")}
    report = shoal.report(args.runs, args.out, **options)
    _print_tables(report.tables)
    print(*report.notes, report.path, sep="\n")


def _versus(args: Arguments) -> None:
    options = {name: getattr(args, name) for name in ("episodes", "seed", "export", "trust")}
    with console.diverted():
        standings = shoal.versus(args.runs, args.out, **options)
    if args.json:
        return print(json.dumps(syntax.plain(standings._asdict())))
    rows = [
        {"entrant": f"{index + 1}: {name}"}
        | {str(at): "" if value is None else f"{value:.3g}" for at, value in enumerate(standings.payoff[index], 1)}
        | ({"rating": f"{standings.ratings[index]:.0f}"} if standings.ratings else {})
        for index, name in enumerate(standings.names)
    ]
    _print_tables({"Mean return of each row with each column": rows})
    print(standings.path)


def _render(args: Arguments) -> None:
    from shoal.api.policies.rendering import render
    from shoal.api.studies.intervening import Experiment

    with console.diverted():
        earned = render(args.run, args.out, Experiment(**_intervention(args)), **_trial_options(args))
    print(f"{args.out}: return {earned:.6g}")


def _export(args: Arguments) -> None:
    options = {name: getattr(args, name) for name in ("checkpoint", "policy", "team", "env", "trust")}
    with console.diverted():
        path = shoal.export(args.run, args.out, **options)
    print(json.dumps({"path": str(path)}) if args.json else path)


def _check(args: Arguments) -> None:
    from shoal.api.checking import check

    with console.diverted():
        facts = check(args.env, syntax.read_words(args.words))
    print(*facts, sep="\n")


def _list(args: Arguments) -> None:
    from shoal.envs.registry import SUITES
    from shoal.settings.catalogue import presets

    print("Algorithms")
    for name, preset in presets().items():
        print(f"  {name:<12} {preset.about}")
    print("  Your own: file.py:name\n\nEnvironments")
    for name, suite in SUITES.items():
        print(f"  {name + '/':<12} {suite.examples}" + (f"  (extra: {suite.extra})" if suite.extra else ""))
    print("  Your own: file.py:name or module:name")


def _config(args: Arguments) -> None:
    from shoal.api.jobs.training import explain

    with console.diverted():
        settings = explain(*_names_and_settings(args.words), config=args.config, trust=args.trust)
    print(settings)


class _Joined(argparse.Action):
    """A repeated flag adds to its list, where argparse would keep only the last."""

    def __call__(self, parser: Any, namespace: Arguments, values: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, f"{earlier},{values}" if earlier else values)


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="shoal", description=str(shoal.__doc__).partition("\n")[0])
    parser.add_argument("--version", action="version", version=f"shoal {shoal.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, action: Callable[[Arguments], None], about: str, *groups: Callable[[Any], None]) -> Any:
        subparser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        subparser.set_defaults(action=action)
        for add_group in groups:
            add_group(subparser.add_argument)
        return subparser.add_argument

    def trust(add: Any) -> None:
        add("--trust", action="store_true", help="import code that the run folder names")

    def request(add: Any) -> None:
        add("words", nargs="*", metavar="ALGO ENV key=value", help="default: rec_ippo lbf/2s-8x8-2p-2f-coop")
        add("--config", metavar="FILE", help="a YAML file of settings; key=value wins over it")

    def trial(add: Any) -> None:
        add("run", metavar="RUN")
        add(
            "words",
            nargs="*",
            metavar="key=value",
            help="env.*, eval.greedy, eval.info, eval.opponent, teams.NAME.policy, non_finite or workers",
        )
        add("--checkpoint", default="last", metavar="last|best|STEP")
        add(
            "--policy",
            metavar="NAME",
            help="which of the run's policies, or cell:I,J of an archive (default: the one that earned its score)",
        )
        add("--env", help="play in another environment, without the run's env.* settings")
        add("--episodes", type=int, metavar="N")
        add("--seed", type=int, metavar="N", help="picks the episodes (default: the run's seed)")

    def limits(add: Any) -> None:
        add(
            "--during",
            action=_Joined,
            metavar="A-B",
            help="intervene only at steps A to B, both included, counted from 0",
        )
        add("--agents", action=_Joined, metavar="AGENTS", help="intervene only in these agents, like 0,2-3")

    def intervention(add: Any) -> None:
        add(
            "--silence",
            action=_Joined,
            metavar="UNITS",
            help="hold at zero: 3,7,10-20, all, or a direction in FILE.npy",
        )
        add("--clamp", action="append", default=[], metavar="UNITS=LEVEL", help="hold at that level; repeat it")
        add("--stimulate", action="append", default=[], metavar="UNITS=LEVEL", help="add that at each step; repeat it")
        limits(add)
        add("--intervene", action=_Joined, metavar="FILE.py:NAME", help="a JAX function (carry, time, info) -> carry")

    def page(add: Any) -> None:
        add("--out", required=True, metavar="PAGE.html")
        add("--export", metavar="DIR", help="also write figures as PDF and SVG, and tables as LaTeX and CSV")

    add = command("train", _train, "Train an algorithm on an environment.", request, trust)
    add("--out", metavar="RUN", help="the run folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="start the run, continue it, or find it complete")
    add("--coordinator", metavar="HOST:PORT", help="for several machines: the address of process 0")
    add("--num-processes", type=int, metavar="N", help="how many processes train this run (under srun, Slurm says)")
    add("--process-id", type=int, metavar="I", help="which of them this is, from 0")
    add = command("sweep", _sweep, "Try many settings: a grid, a search or a population.", request, trust)
    add("--vary", action="append", default=[], metavar="KEY=VALUES", help="[1e-3,3e-3], 0.9..0.99 or log:1e-4..1e-2")
    add("--trials", type=int, metavar="N", help="search with this many trials (default: every combination)")
    add("--pbt", type=int, metavar="N", help="population-based training with this many members")
    add("--fresh-seeds", type=int, default=3, metavar="N", help="to train the winner on, for its score (default: 3)")
    add("--out", metavar="DIR", help="the sweep's folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="start the sweep, continue it, or find it complete")
    add("--json", action="store_true", help="print one JSON object")
    add = command("resume", _resume, "Continue a stopped run or sweep, or extend a finished run.", trust)
    add("run", metavar="RUN")
    add("words", nargs="*", metavar="steps=N", help="also devices, workers, non_finite, checkpoint.* and log.*")
    add("--env", help="where the run's environment is now, if its file has moved")
    add = command("eval", _eval, "Score a checkpoint.", trial, intervention, trust)
    add("--json", action="store_true", help="print one JSON object")
    add = command("record", _record, "Record episodes with the network's activity.", trial, intervention, trust)
    add("--out", required=True, metavar="FILE.h5")
    add(
        "--layers",
        action=_Joined,
        metavar="NAME,...",
        help="also record these layers, such as hidden_0 or encoder.conv_0_0",
    )
    add("--replay", metavar="FILE.h5", help="feed the policy this recording's observations, open-loop")
    add = command("lesion", _lesion, "Silence some units, against random sets of as many.", trial, limits, trust)
    add("--units", action=_Joined, required=True, metavar="UNITS", help="like 3,7,10-20")
    add("--controls", type=int, default=99, metavar="N", help="how many random sets (default: 99)")
    add("--json", action="store_true", help="print one JSON object")
    add = command("inspect", _inspect, "Analyse a recording.", page, trust)
    add("file", metavar="FILE.h5")
    add("--decode", default="action", metavar="NAME", help="the variable for tuning and decoding (default: action)")
    add("--event", metavar="NAME", help="average around steps where this becomes non-zero (default: reward)")
    add("--variable", action="append", default=[], metavar="NAME", help="screen this one, and not all; repeat it")
    add("--agent", type=int, default=0, metavar="N")
    add("--fixed-points", metavar="RUN", help="also draw those of the recorded run, under the mean observation")
    add = command("report", _report, "Compare runs across seeds.", page)
    add("runs", nargs="+", metavar="RUN", help="run folders, or folders of them")
    add("--metric", default="eval/return", metavar="NAME", help="a key of metrics.jsonl (default: eval/return)")
    add("--baseline", metavar="METHOD", help="compare the others with this one: its name, or a folder of its runs")
    add("--marl-eval", metavar="FILE.json", help="also write the JSON of Gorsane et al. 2022")
    add = command("versus", _versus, "Play runs against each other, or with each other.", page, trust)
    add("runs", nargs="+", metavar="RUN", help="run folders, random, or file.py:name of a scripted player")
    add("--episodes", type=int, default=128, metavar="N", help="for each pair in each seat (default: 128)")
    add("--seed", type=int, default=0, metavar="N", help="picks the episodes")
    add("--json", action="store_true", help="print one JSON object")
    add = command("render", _render, "Draw an episode with the suite's own renderer.", trial, intervention, trust)
    add("--out", type=Path, required=True, metavar="FILE.gif", help="for pgx, FILE.svg")
    add = command("export", _export, "Write the greedy policy as an ONNX file.", trust)
    add("run", metavar="RUN")
    add("--out", required=True, metavar="FILE.onnx")
    add("--checkpoint", default="last", metavar="last|best|STEP")
    add("--policy", metavar="NAME", help="which of the run's policies (default: the one that earned its score)")
    add("--team", metavar="NAME", help="with several teams, only this one's")
    add("--env", help="where the run's environment is now, if its file has moved")
    add("--json", action="store_true", help="print one JSON object")
    add = command("check", _check, "Try an environment against the contract.")
    add("env", metavar="ENV")
    add("words", nargs="*", metavar="env.key=value")
    command("list", _list, "List the algorithms and environments.")
    command("config", _config, "Print the resolved settings with their meaning.", request, trust)
    return parser, commands.choices


def command_line() -> int:
    """`main`, for a process that is shoal's alone."""
    process.take_over()
    status = main()
    console.end_results()
    gc.freeze()  # Collecting at exit would only take time.
    # An orderly exit would wait for the compiler, or for other processes, which may be dead or waiting for this one.
    if (status and _is_compiling()) or (status in (1, 2) and _in_cluster()):
        sys.stderr.flush()
        os._exit(status)
    return status


def _is_compiling() -> bool:
    return (
        "shoal.training.programs.compiling" in sys.modules
        and sys.modules["shoal.training.programs.compiling"].is_busy()
    )


def _in_cluster() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser, commands = _parsers()
    # Only a parser without subcommands lets key=value words stand on either side of a flag.
    args = (
        commands[words[0]].parse_intermixed_args(words[1:])
        if words and words[0] in commands
        else parser.parse_args(words)
    )
    try:
        args.action(args)
    except UsageError as error:
        say(f"shoal: {error}")
        return 2
    except (TrainingError, OSError) as error:
        say(f"shoal: {error}")
        return 1
    except KeyboardInterrupt as stop:
        say("shoal: stopped.")
        return 128 + stop.signal if isinstance(stop, Interrupted) else 130
    except Exception as error:
        if not _in_cluster():
            raise
        say(f"shoal: stopped, perhaps because another process died. Repeat with --resume. {describe(error)}")
        return 1
    return 0
