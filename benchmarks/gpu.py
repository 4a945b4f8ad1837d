"""Tests and times shoal on this machine's GPU, and adds each row to gpu.md: python benchmarks/gpu.py [PART ...]

It installs nothing, and skips a part whose packages are missing. Each part is stopped after eight minutes.
With REHEARSE=1 it runs on any backend, at sizes too small to mean anything.
"""

import collections
import contextlib
import gzip
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import HERE, command, scratch, shoal, train

PART_SECONDS = 480
REHEARSAL = bool(os.environ.get("REHEARSE"))
WIDTHS = (128,) if REHEARSAL else (256, 1024, 4096)
LBF, DISCRETE, CONTINUOUS = "lbf/2s-8x8-2p-2f-coop", "gymnax/CartPole-v1", "gymnax/Pendulum-v1"
QUICK = "eval.absolute_episodes=0 eval.episodes=1 devices=1"
REJAX = os.environ.get("REJAX_PATH", str(HERE.parent / ".venv/rejax"))
"""A folder with rejax, and the older gymnax that it needs."""
BESIDE_REJAX = {"ppo": ("e_ppo", DISCRETE, 512), "pqn": ("g_pqn", DISCRETE, 2048), "sac": ("e_sac", CONTINUOUS, 256)}
"""The workload, its task, and the steps of one environment in an interval."""


def one_at_a_time(jobs):
    """What each job prints last, by its name. A job is a script's words, and its variables.

    Compiling takes far longer than timing. So a job for each core compiles, and they then have the GPU in turn.
    """
    names, results, together = list(jobs), {}, min(os.cpu_count(), 16)
    for first in range(0, len(names), together):
        with contextlib.ExitStack() as stack:
            waiting = {name: stack.enter_context(started(*jobs[name])) for name in names[first : first + together]}
            for job in waiting.values():
                next((line for line in job.stdout if line == "ready\n"), None)
            for name, job in waiting.items():
                with contextlib.suppress(BrokenPipeError):
                    job.stdin.write("\n")
                    job.stdin.flush()
                found = next((line for line in job.stdout if line.startswith("{")), "{}")
                results[name] = collections.defaultdict(lambda: float("nan"), json.loads(found))
    return results


@contextlib.contextmanager
def started(words, variables=None):
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | (variables or {})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(
            [sys.executable, *words.split()], cwd=HERE, env=environment, stderr=errors, **pipes
        ) as job:
            yield job
        errors.seek(0)
        if job.returncode:
            print(f"{words} failed:\n{errors.read()[-2000:]}", file=sys.stderr)


def timed(words, every):
    every //= 8 if REHEARSAL else 1
    return f"alone_on_gpu.py {words} eval.every={every} steps=1e12 checkpoint.every=1e12 {QUICK}"


def numeric(marker, *folders):
    """With the precision that users get."""
    tests, chosen = [HERE.parent / "tests" / name for name in folders], ["-k", "maths or gae"] * REHEARSAL
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=line",
        "--continue-on-collection-errors",
        "-m",
        marker,
        *chosen,
        *tests,
    ]
    platforms = {} if REHEARSAL else {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    lines = subprocess.run(pytest, env=os.environ | platforms, capture_output=True, text=True).stdout.splitlines()
    yield from (("A numeric test", line) for line in lines if line.startswith(("FAILED", "ERROR")))
    yield f"The tests of {' and '.join(folders)}", lines[-1]


def default():
    cache = str(scratch())
    cold, warm = (train("steps=1" * REHEARSAL, XDG_CACHE_HOME=cache) for _ in range(2))
    reached = next((f"{line['step']:,}" for line in cold.metrics if line["eval/return"] >= 0.95), "**never**")
    yield (
        "The default task: its last return, and the step from which it has 0.95",
        f"{cold.metrics[-1]['eval/return']:.3f}; {reached}",
    )
    yield "Its steps, and its steps/s", f"{warm.metrics[-1]['step']:,}; {warm.speed:,.0f}"
    yield "Its seconds with a cold cache, and with a warm one", f"{cold.seconds:.0f}; {warm.seconds:.0f}"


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


def rejax():
    if not (Path(REJAX, "rejax").exists() or importlib.util.find_spec("rejax")):
        yield "rejax", "skipped: it needs rejax"
        return
    jobs, path = {}, {"PYTHONPATH": os.pathsep.join(filter(None, [REJAX, os.environ.get("PYTHONPATH")]))}
    for name, (workload, task, steps) in BESIDE_REJAX.items():
        for width in WIDTHS[::2]:
            ours = f"workloads/{workload}.yaml num_envs={width} sized_for=none"
            jobs[name, width, "shoal"] = (timed(ours, width * steps),)
            jobs[name, width, "rejax"] = f"peers/run_rejax.py {name} {Path(task).name} {width * steps} {width}", path
    found = one_at_a_time(jobs)
    for name, width in dict.fromkeys(job[:2] for job in jobs):
        ours, theirs = (found[name, width, library]["speed"] for library in ("shoal", "rejax"))
        yield (
            f"`{name}` at rejax's defaults, with {width} environments: steps/s in shoal and in rejax",
            f"{ours:,.0f}; {theirs:,.0f}",
        )


def speed():
    commands = {
        **{f"ppo {DISCRETE} num_envs={width}": 2048 * width for width in WIDTHS},
        **{f"openes {CONTINUOUS} algo.population={width}": 8000 * width for width in WIDTHS},
        f"pqn {DISCRETE}": 2**21,
        f"sac {CONTINUOUS}": 2**15,
        f"dqn {DISCRETE}": 2**17,
        "rec_ppo zebrafish/forage": 2**19,
    }
    jobs = {words: (timed(words, every),) for words, every in commands.items()}
    jobs |= {task: (f"collection.py {task} {WIDTHS[-1]} wait",) for task in (DISCRETE, CONTINUOUS)}
    found = one_at_a_time(jobs)
    yield from ((f"`{words}`: steps/s", f"{found[words]['speed']:,.0f}") for words in commands)
    for task in (DISCRETE, CONTINUOUS):
        speeds = f"{found[task]['speed']:,.0f}; {found[task]['bare']:,.0f}"
        yield f"{WIDTHS[-1]} of `{task}`: steps/s when collected with a policy, and in a bare loop", speeds


def python():
    """Python environments, beside the same machine's CPU."""
    commands = {"ppo gymnasium/Hopper-v5": 4096, "sac gymnasium/HalfCheetah-v5 algo.warmup_steps=200": 800}
    sides = {"gpu": {}, "cpu": {"JAX_PLATFORMS": "cpu"}}
    found = one_at_a_time(
        {
            (words, side): (timed(words, every), variables)
            for words, every in commands.items()
            for side, variables in sides.items()
        }
    )
    for words in commands:
        yield (
            f"`{words}`: steps/s with the GPU, and without",
            "; ".join(f"{found[words, side]['speed']:,.0f}" for side in sides),
        )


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


PARTS = {  # Each with the packages that it needs beyond shoal's core.
    "numeric": (lambda: numeric("not slow or numeric", "ops", "networks"), ["pytest", "gymnax"]),
    "equations": (lambda: numeric("numeric", "algorithms"), ["pytest", "gymnax"]),
    "default": (default, []),
    "resume": (resume, []),
    "devices": (devices, ["gymnax"]),
    "speed": (speed, ["gymnax"]),
    "rejax": (rejax, ["gymnax"]),
    "python": (python, ["mujoco"]),
    "profile": (profile, ["gymnax"]),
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
