"""Trains rows of scores.yaml, and rewrites the table and curves in the docs: python benchmarks/scores.py [ROW ...]

Each row's curves are kept in benchmarks/scores/, so the others need not be trained again. `table` trains none.
A row's warnings are printed: one that meets its mark should have none.
"""

import json
import sys

import numpy as np
import yaml
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from measure import HERE, train

ROWS = yaml.safe_load((HERE / "scores.yaml").read_text())
DEFAULTS = "num_seeds=3 devices=1 eval.episodes=128 eval.absolute_episodes=0"
DOCS = HERE.parent / "docs"
MARKER = "<!-- `make scores` writes what follows. -->\n"
SHOWN = ("eval/win_rate", "eval/centre/return", "eval/rl/return")


def run_row(name):
    algorithm, env, *settings = ROWS[name][0].split()
    algorithm = str(HERE.parent / algorithm) if ".py:" in algorithm else algorithm
    trained = train(" ".join([algorithm, env, DEFAULTS, *settings]))
    run = trained.run
    print(*(f"{name}: {line}\n" for line in trained.output.splitlines() if line.startswith("Warning")), sep="", end="")
    logs = [[json.loads(line) for line in log.read_text().splitlines()] for log in sorted(run.rglob("metrics.jsonl"))]
    keys = ["step", *([key for key in SHOWN if key in logs[0][0]] or ["eval/return"])]
    curves = [{key: [round(line[key], 3) for line in log] for key in keys} for log in logs]
    (HERE / "scores" / f"{name}.json").write_text(json.dumps(curves) + "\n")


def table(results):
    yield "\n| Row | `shoal train ...` | Final score of each seed | Mark |\n|---|---|---|---|"
    for name, (arguments, mark) in ROWS.items():
        seeds = results.get(name, [{}])
        labels = {key: "" if key == "eval/return" else f"{key.split('/')[1]} " for key in seeds[0] if key != "step"}
        finals = "; ".join(label + ", ".join(f"{seed[key][-1]:.4g}" for seed in seeds) for key, label in labels.items())
        yield f"| {name} | `{arguments}` | {finals or 'not run'} | {mark} |"
    yield "\n![The learning curve of each row and seed](images/scores.png)\n"


def draw(results):
    figure = Figure((14, 1.9 * -(-len(results) // 5)), layout="constrained")
    for index, (name, seeds) in enumerate(results.items(), 1):
        axes = figure.add_subplot(-(-len(results) // 5), 5, index)
        for seed in seeds:
            axes.plot(seed["step"], np.array(list(seed.values())[1], float), linewidth=1.2)
        axes.set_title(name, fontsize=10)
        axes.set_xlim(0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images/scores.png", dpi=80)


if __name__ == "__main__":
    names = [name for name in sys.argv[1:] or ROWS if name != "table"]
    if not set(names) <= set(ROWS):
        sys.exit(f"Choose from: {' '.join(ROWS)}")
    for name in names:
        run_row(name)
    kept = {name: HERE / "scores" / f"{name}.json" for name in ROWS}
    results = {name: json.loads(path.read_text()) for name, path in kept.items() if path.exists()}
    draw(results)
    page = DOCS / "scores.md"
    page.write_text(page.read_text().partition(MARKER)[0] + MARKER + "\n".join(table(results)))
