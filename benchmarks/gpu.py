"""Tests and times shoal on this machine's GPU, and adds each row to gpu.md: python benchmarks/gpu.py [PART ...]

It installs nothing, and skips a part whose packages are missing. Each part is stopped after eight minutes.
With REHEARSE=1 it runs on any backend, at sizes too small to mean anything.
"""

import collections
import gzip
import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from measure import HERE, command, scratch, shoal, train

PART_SECONDS = 480
REHEARSAL = bool(os.environ.get("REHEARSE"))
WIDTHS = (128,) if REHEARSAL else (256, 1024, 4096)
LBF = "lbf/2s-8x8-2p-2f-coop"
DISCRETE, CONTINUOUS = (
    ("gymnax/CartPole-v1", "gymnax/Pendulum-v1")
    if importlib.util.find_spec("gymnax")
    else (f"{HERE.parent}/examples/corridor.py:Corridor", f"{HERE.parent}/examples/maze.py:Maze")
)
QUICK = "eval.absolute_episodes=0 eval.episodes=8 devices=1"
SPEEDS = {  # The task, the settings, and the steps of one environment in each of four intervals.
    "ppo": (DISCRETE, "num_envs={}", 2048),
    "pqn": (DISCRETE, "num_envs={}", 2048),
    "sac": (CONTINUOUS, "num_envs={} algo.updates=8 algo.batch_size=1024", 256),
    "openes": (CONTINUOUS, "algo.population={}", 8000),
}


def numeric(marker, *folders):
    """With the precision that users get."""
    tests, chosen = [HERE.parent / "tests" / name for name in folders], ["-k", "maths or gae"] * REHEARSAL
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-m", marker, *chosen, *tests]
    platforms = {} if REHEARSAL else {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    lines = subprocess.run(pytest, env=os.environ | platforms, capture_output=True, text=True).stdout.splitlines()
    yield from (("A numeric test", line) for line in lines if line.startswith(("FAILED", "ERROR")))
    yield f"The tests of {' and '.join(folders)}", lines[-1]


def default():
    run = train("steps=1" if REHEARSAL else "")
    yield "The default task's last return, which should reach 0.95", f"{run.metrics[-1]['eval/return']:.3f}"
    yield "Its steps, and its seconds with compiling", f"{run.metrics[-1]['step']:,} in {run.seconds:.0f}"


def resume():
    def log(run):
        return [{key: line[key] for key in line if "second" not in key} for line in run.metrics]

    for name, task in (("rec_ippo", LBF), ("dqn", LBF))[REHEARSAL:]:
        settings = f"{name} {task} deterministic_kernels=true algo.lr_decay=false eval.every=4096 {QUICK}"
        settings += " algo.epsilon_steps=4096" * (name == "dqn")
        whole, halves = train(f"{settings} steps=8192"), train(f"{settings} steps=4096")
        shoal("resume", halves.run, "steps=8192")
        yield f"`{name}` resumes to the log of an uninterrupted run", "yes" if log(whole) == log(halves) else "**no**"


def devices():
    count = command(sys.executable, "-c", "import jax; print(jax.device_count())").output.split()[-1]
    if count == "1" and not REHEARSAL:
        yield "Several GPUs", "skipped: there is one"
        return

    every = 128 * WIDTHS[-1]
    settings = f"ppo {DISCRETE} sized_for=none eval.every={every} steps={4 * every} eval.absolute_episodes=0"
    for used in (1, 2):
        run = train(f"{settings} num_envs={2 * WIDTHS[-1]} devices={used}")
        outcome = f"{run.speed:,.0f} and {run.metrics[-1]['eval/return']:.3g}"
        yield f"`ppo` with {2 * WIDTHS[-1]} environments on {used} device(s): steps/s and return", outcome
    seeds = train(f"{settings} num_seeds=4 devices=2").run
    returns = json.loads((seeds / "summary.json").read_text())["final"]["returns"]
    yield "Four seeds on two devices: returns", ", ".join(f"{each:.3g}" for each in returns)


def speed(name):
    task, settings, steps = SPEEDS[name]
    for width in WIDTHS:
        every, sizes = width * steps // (8 if REHEARSAL else 1), settings.format(width)
        run = train(f"{name} {task} {sizes} sized_for=none eval.every={every} steps={4 * every} {QUICK}")
        yield f"`{name} {Path(task).name} {sizes}`: steps/s", f"{run.speed:,.0f}"


def collection():
    for task in (DISCRETE, CONTINUOUS)[REHEARSAL:]:
        for width in WIDTHS:
            found = json.loads(command(sys.executable, HERE / "collection.py", task, width).output.splitlines()[-1])
            speeds = f"{found['speed']:,.0f} and {found['bare']:,.0f}"
            yield f"Steps/s of {width} of `{Path(task).name}`, collected with a policy and in a bare loop", speeds


def rejax():
    for name, task, steps in (
        ("ppo", "CartPole-v1", 81920),
        ("sac", "Pendulum-v1", 2048),
        ("pqn", "CartPole-v1", 327680),
    ):
        ours = train(workload=f"{'g' if name == 'pqn' else 'e'}_{name}").speed
        theirs = command(sys.executable, HERE / "peers/run_rejax.py", name, task, steps).speed
        yield f"`{name}` at rejax's defaults: steps/s in shoal and in rejax", f"{ours:,.0f} and {theirs:,.0f}"


def profile():
    """The kernels between PPO's two evaluations."""
    import jax

    import shoal

    actions = iter([lambda: jax.profiler.start_trace(folder, create_perfetto_trace=True), jax.profiler.stop_trace])
    folder, every = scratch(), 64 * WIDTHS[-1]
    settings = {"num_envs": WIDTHS[-1], "steps": 8 * every, "eval.every": 4 * every, "eval.episodes": 8, "devices": 1}
    shoal.train("ppo", DISCRETE, settings, out=scratch("run"), on_metrics=lambda line: next(actions)())

    events = json.loads(gzip.decompress(next(folder.rglob("perfetto_trace.json.gz")).read_bytes()))["traceEvents"]
    spent = collections.Counter()
    for event in events:
        if "hlo_op" in event.get("args", {}) and not event["name"].startswith(("while", "call", "end:")):
            spent[event["name"].rstrip("0123456789._")] += event.get("dur", 0)
    for kernel, time in spent.most_common(8):
        yield f"PPO's kernel time in `{kernel[:60]}`", f"{time / spent.total():.0%}"


def fish():
    every = 2**11 if REHEARSAL else 2**20
    run = train(f"rec_ppo zebrafish/forage eval.every={every} steps={3 * every} num_envs={WIDTHS[:2][-1]} {QUICK}")
    yield "`rec_ppo zebrafish/forage`: steps/s", f"{run.speed:,.0f}"


PARTS = {  # Each with the packages that it needs beyond shoal's core.
    "numeric": (lambda: numeric("not slow or numeric", "ops", "networks"), ["pytest", "gymnax"]),
    "equations": (lambda: numeric("numeric", "algorithms"), ["pytest", "gymnax"]),
    "default": (default, []),
    "resume": (resume, []),
    "devices": (devices, []),
    **{name: (lambda name=name: speed(name), []) for name in SPEEDS},
    "collection": (collection, []),
    "rejax": (rejax, ["gymnax", "rejax"]),
    "profile": (profile, []),
    "fish": (fish, []),
}


def write(text):
    print(text, flush=True)
    with Path("gpu.md").open("a") as table:
        print(text, file=table)


def run_part(name):
    """In a process group of its own, so that it can be stopped whole, and gives the GPU's memory back."""
    if missing := [package for package in PARTS[name][1] if not importlib.util.find_spec(package)]:
        return write(f"| {name} | skipped: it needs {' and '.join(missing)} |")

    with subprocess.Popen([sys.executable, __file__, "--part", name], start_new_session=True) as part:
        try:
            if part.wait(PART_SECONDS):
                write(f"| {name} | **failed** |")
        except subprocess.TimeoutExpired:
            write(f"| {name} | stopped after eight minutes |")
        finally:
            if part.poll() is None:
                os.killpg(part.pid, signal.SIGKILL)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--part"]:
        for what, value in PARTS[sys.argv[2]][0]():
            write(f"| {what} | {value} |")
        sys.exit()

    if not PARTS.keys() >= set(sys.argv[1:]):
        sys.exit(f"Choose from: {' '.join(PARTS)}")
    describe = "import jax; print(jax.default_backend(), jax.__version__, jax.devices()[0].device_kind)"
    backend, version, kind = command(sys.executable, "-c", describe).output.splitlines()[-1].split(" ", 2)
    if backend == "cpu" and not REHEARSAL:
        sys.exit("JAX finds no GPU here. `make gpu` installs its plugin, and REHEARSE=1 tries this script on a CPU.")

    write(f"\n# On {kind}, with JAX {version}{', in rehearsal' * REHEARSAL}\n\n| Measurement | Result |\n|---|---|")
    for name in sys.argv[1:] or PARTS:
        run_part(name)
