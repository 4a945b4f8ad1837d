"""docs/census.md: a section for each suite, so that some can be redone while the others' rows stay."""

import re
from collections import defaultdict
from importlib import metadata
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "census.md"
OUTCOMES = ("matches", "refused", "differs")
PACKAGES = {
    "gymnax": ["gymnax"],
    "jumanji": ["jumanji"],
    "lbf": ["jumanji"],
    "rware": ["jumanji"],
    "jaxmarl": ["jaxmarl"],
    "smax": ["jaxmarl"],
    "brax": ["brax", "mujoco"],
    "playground": ["playground", "mujoco"],
    "pgx": ["pgx"],
    "gymnasium": ["gymnasium"],
    "pettingzoo": ["pettingzoo", "mpe2"],
}
_INTRODUCTION = """# Census of the suites

`make census` writes this page, and `ONLY="suite ..."` redoes some suites. It steps each task through shoal and through
the suite's own API, with the same keys and actions, to the end of an episode. It compares who the agents are, their
turns, actions, observations, legal moves and rewards, the kind of ending, the final observation and the time limit.
Brax, multi-agent Brax and Playground play the four steps before their limit, from a reset. `lbf` and `rware` have
names without end, so theirs are samples. The census downloads nothing, and so a task whose data is absent is refused.
"""


def read(page=PAGE):
    """For each suite, its versions and each task's outcome and reason."""
    suites = {}
    for section in (page.read_text() if page.exists() else "").split("\n## ")[1:]:
        name, versions, *lines = filter(None, section.splitlines())
        rows = [re.split(r" ?(?<!\\)\| ?", line)[1:-1] for line in lines[2:]]
        tasks = {
            task.replace("\\|", "|"): (outcome, reason.replace("\\|", "|"))
            for outcome, listed, reason in rows
            for task in re.findall("`([^`]+)`", listed)
        }
        suites[name] = (versions, tasks)
    return suites


def versions(suite):
    return "With " + ", ".join(f"{package} {metadata.version(package)}" for package in PACKAGES[suite]) + "."


def write(suites, page=PAGE):
    names = [name for name in PACKAGES if name in suites]
    counts = {
        name: [sum(found == outcome for found, _ in suites[name][1].values()) for outcome in OUTCOMES] for name in names
    }
    counts["All"] = [sum(column) for column in zip(*counts.values(), strict=True)]
    lines = [
        _INTRODUCTION,
        *_table(["Suite", "Match", "Refused", "Differ"], [[name, *n] for name, n in counts.items()]),
    ]
    for name in names:
        groups = defaultdict(list)
        for task, result in suites[name][1].items():
            groups[result].append(f"`{task}`")
        ordered = sorted(groups, key=lambda result: OUTCOMES.index(result[0]))
        rows = [[outcome, ", ".join(groups[outcome, reason]), reason] for outcome, reason in ordered]
        lines += ["", f"## {name}", "", suites[name][0], "", *_table(["Outcome", "Tasks", "Reason"], rows)]
    page.write_text("\n".join(lines) + "\n")


def _table(heads, rows):
    def line(cells):
        return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"

    return [line(heads), "|---" * len(heads) + "|", *map(line, rows)]
