"""Seconds to a score, beside Stable-Baselines3 and SBX: python benchmarks/race.py [sac] [ppo] [alike] [zoo]

The words choose among the algorithms and the peers' settings, and without any of a kind all of it runs.
Each training has a core to itself and a cold cache. The libraries take turns, so that a drift slows all.
"""

import json
import os
import queue
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from measure import HERE, command, python_of, scratch

RACES = {
    "sac": {"body": "HalfCheetah", "score": 5000, "every": 5000, "budget": 250_000},
    "ppo": {"body": "Hopper", "score": 2000, "every": 20480, "budget": 1_000_000},
}
SETTINGS = {"alike": "Like shoal's", "zoo": "The zoo's"}
LIBRARIES = {"stable_baselines3": "Stable-Baselines3", "sbx": "SBX", "shoal": "shoal"}
SEEDS = range(3)
PATIENCE = 300
"""Seconds after which a training that has not reached its score is stopped."""


def run(algorithm, library, settings, seed, free_cores):
    """The last line of one training, with its seconds. Those are infinite if it did not reach the score."""
    entry = RACES[algorithm] | {"algorithm": algorithm, "library": library, "settings": settings, "seed": seed}
    python, script = (sys.executable, "shoal") if library == "shoal" else (python_of("baselines"), "baselines")
    words = python, HERE / f"peers/run_{script}.py", json.dumps(entry | {"patience": PATIENCE})
    core = free_cores.get()
    try:
        ran = command("taskset", "-c", core, *words, XDG_CACHE_HOME=str(scratch()))
    finally:
        free_cores.put(core)
    end = json.loads(ran.output.splitlines()[-1])
    print(algorithm, library, settings, seed, f"{ran.seconds:.0f} s", end, file=sys.stderr)
    return end | {"seconds": ran.seconds if end["best"] >= entry["score"] else float("inf")}


def rows(algorithm, chosen_settings):
    entrants = [(library, settings) for settings in chosen_settings for library in LIBRARIES if library != "shoal"]
    entrants, cores, free_cores = [*entrants, ("shoal", None)], os.sched_getaffinity(0), queue.SimpleQueue()
    for core in cores:
        free_cores.put(core)
    with ThreadPoolExecutor(len(cores)) as pool:
        runs = [[pool.submit(run, algorithm, *entrant, seed, free_cores) for entrant in entrants] for seed in SEEDS]
    ends = [[each.result() for each in seeds] for seeds in zip(*runs, strict=True)]
    medians = [statistics.median(end["seconds"] for end in seeds) for seeds in ends]

    def figure(value, form):
        return "Not reached" if value == float("inf") else format(value, form)

    for (library, settings), seeds, median in zip(entrants, ends, medians, strict=True):
        yield [
            "{} to {score:,} on {body}-v5".format(algorithm.upper(), **RACES[algorithm]),
            LIBRARIES[library],
            SETTINGS.get(settings, "Its defaults"),
            figure(median, ".0f"),
            "; ".join(figure(end["seconds"], ".0f") for end in seeds),
            "; ".join(f"{end['steps'] / 1000:.0f}k" for end in seeds),
            figure(median / medians[-1], ".1f"),
        ]


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= {*RACES, *SETTINGS}:
        sys.exit(f"Choose from: {' '.join([*RACES, *SETTINGS])}")
    algorithms, settings = ([name for name in kind if name in sys.argv] or list(kind) for kind in (RACES, SETTINGS))
    python_of("baselines")
    print("| Race | Library | Settings | Seconds | Each seed | Steps | Ratio |\n|---|---|---|--:|---|---|--:|")
    for algorithm in algorithms:
        for cells in rows(algorithm, settings):
            print(f"| {' | '.join(cells)} |", flush=True)
