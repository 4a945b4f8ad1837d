"""Holds the shipped settings to their marks on small tasks: python benchmarks/marks.py [ROW ...]

The rows are in marks.yaml. It exits with 1 if any fails.
"""

import json
import statistics
import sys

import yaml
from measure import HERE, train

ROWS = yaml.safe_load((HERE / "marks.yaml").read_text())
DEFAULTS = "devices=1 eval.every=1e7 eval.episodes=128 eval.absolute_episodes=0"


def median_score(run, checkpoint):
    summaries = list(run.glob("seed-*/summary.json")) or [run / "summary.json"]
    return statistics.median(json.loads(path.read_text())[checkpoint]["return"] for path in summaries)


def passes(name):
    row = ROWS[name]
    algorithm, env, settings = row["train"].split(maxsplit=2)
    trained = train(f"{algorithm} {HERE.parent / env if '.py:' in env else env} {DEFAULTS} {settings}")
    if "ceiling" in row:
        score, wanted = median_score(trained.run, "best"), f"at most {row['ceiling']}"
        passed = score <= row["ceiling"]
    else:
        score, wanted = median_score(trained.run, "final"), f"at least {row['mark']}, and no warning"
        passed = score >= row["mark"] and "Warning" not in trained.output
    print(f"{name}: {score:.3g}, {'ok' if passed else 'FAILED'} ({wanted})", flush=True)
    return passed


if __name__ == "__main__":
    names = sys.argv[1:] or list(ROWS)
    if not set(names) <= set(ROWS):
        sys.exit(f"Choose from: {' '.join(ROWS)}")
    if failed := [name for name in names if not passes(name)]:
        sys.exit(f"Failed: {' '.join(failed)}")
