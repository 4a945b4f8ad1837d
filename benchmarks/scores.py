"""Trains rows of scores.yaml, and rewrites the tables and curves in the docs: python benchmarks/scores.py [ROW ...]

Each row's curves and warnings are kept in benchmarks/scores/, so the others need not be trained again.
`table` trains none.
"""

import json
import re
import statistics
import sys

import yaml
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from measure import HERE, shoal, train

GROUPS = yaml.safe_load((HERE / "scores.yaml").read_text())
ROWS = {name: row for rows in GROUPS.values() for name, row in rows.items()}
DEFAULTS = "devices=1 eval.episodes=128 eval.absolute_episodes=0"
DOCS = HERE.parent / "docs"
SCORES = {
    "eval/win_rate": "wins",
    "eval/is_success": "successes",
    "eval/captures": "captures",
    "eval/centre/return": "centre's return",
    "eval/champion/return": "champion's return",
    "eval/return": "return",
}
"""What a row is judged by: the first of these that it logs."""


def from_anywhere(words):
    return re.sub(r"[\w/]+\.py:", lambda found: str(HERE.parent / found[0]), words).split()


def evaluated(run, words):
    """The last policy's means in an environment with other settings."""
    result = json.loads(shoal("eval", run, *from_anywhere(words), "--json").output.splitlines()[-1])
    return {name: round(value, 3) for name, value in result.items() if isinstance(value, float)}


def train_seed(row, seed):
    algorithm, env, *settings = from_anywhere(row["train"])
    trained = train(" ".join([algorithm, env, DEFAULTS, f"seed={seed}", *settings]))
    metric = next(key for key in SCORES if key in trained.metrics[0])
    return {
        "metric": metric,
        **({"under": {words: evaluated(trained.run, words) for words in row["under"]}} if "under" in row else {}),
        "steps": [line["step"] for line in trained.metrics],
        "scores": [round(line[metric], 3) for line in trained.metrics],
        "seconds": round(trained.seconds),
        "warnings": [line for line in trained.output.splitlines() if line.startswith("Warning")],
    }


def train_row(name):
    seeds = []
    for seed in range(ROWS[name].get("seeds", 3)):
        seeds.append(train_seed(ROWS[name], seed))
        print(name, seed, seeds[-1]["scores"], seeds[-1].get("under", ""), *seeds[-1]["warnings"], flush=True)
    stored(name).write_text("[\n" + ",\n".join(map(json.dumps, seeds)) + "\n]\n")


def stored(name):
    return HERE / "scores" / f"{name}.json"


def figure_of(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cells(row, seeds):
    last = [seed["scores"][-1] for seed in seeds]
    median, unit = statistics.median(last), SCORES[seeds[0]["metric"]]
    seconds = [seed["seconds"] for seed in seeds if "seconds" in seed]
    return {
        "`shoal train ...`": f"`{row['train']}`",
        "Score": f"**{figure_of(median)}**" + ("" if "return" in unit else f" {unit}"),
        "Each seed": "; ".join(map(figure_of, last)),
        "Seconds": f"{statistics.median(seconds):,.0f}" if seconds else "",
        "Compare": row.get("compare", ""),
        "Warned": f"{warned} of {len(seeds)}" if (warned := sum(bool(seed["warnings"]) for seed in seeds)) else "",
    }


def controls(row, seeds):
    """A row for each of its further evaluations."""
    for words in row.get("under", ()):
        results = [seed["under"][words] for seed in seeds]
        names = [name for name in results[0] if name != "length"]
        means = {name.capitalize(): "; ".join(figure_of(result[name]) for result in results) for name in names}
        yield {"Trained by": f"`{row['train']}`", "`shoal eval RUN ...`": f"`{words}`"} | means


def table(rows):
    columns = [column for column in max(rows, key=len) if any(row.get(column) for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def draw(results, path, columns=4):
    rows = -(-len(results) // columns)
    figure = Figure((3.1 * columns, 2.2 * rows), layout="constrained")
    for index, (name, seeds) in enumerate(results.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for seed in seeds:
            axes.plot(seed["steps"], seed["scores"], linewidth=1.3)
        algorithm, env, *settings = ROWS[name]["train"].split()
        env = next((word.partition("=")[2] for word in settings if word.startswith(("env.body=", "env.game="))), env)
        axes.set_title(f"{algorithm.rpartition(':')[2]}  {env.rpartition(':')[2]}", fontsize=9)
        axes.set_ylabel(SCORES[seeds[0]["metric"]], fontsize=8)
        axes.set_xlim(0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("environment steps", fontsize=9)
    figure.savefig(path, dpi=80)


def publish():
    """Fills the page between each group's two markers."""
    page = DOCS / "scores.md"
    for group, rows in GROUPS.items():
        results = {name: json.loads(stored(name).read_text()) for name in rows if stored(name).exists()}
        if results:
            image = f"images/scores-{group}.png"
            draw(results, DOCS / image)
            scores = [cells(ROWS[name], seeds) for name, seeds in results.items()]
            further = [each for name, seeds in results.items() for each in controls(ROWS[name], seeds)]
            tables = "\n".join(table(each) for each in (scores, further) if each)
            section = f"\n{tables}\n![The learning curve of each row and seed]({image})\n"
            markers = re.compile(rf"(?<=<!-- make scores: {group} -->\n).*?(?=<!-- end -->)", re.DOTALL)
            page.write_text(markers.sub(section, page.read_text(), count=1))


if __name__ == "__main__":
    names = [name for name in sys.argv[1:] or ROWS if name != "table"]
    if not set(names) <= set(ROWS):
        sys.exit(f"Choose from: {' '.join(ROWS)}")
    for name in names:
        train_row(name)
    publish()
