"""A fingerprint changes with what the code would do, and with nothing else."""

import argparse
import functools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from support import TESTS

from shoal.runs.provenance import fingerprints
from shoal.support import imports
from shoal.support.fingerprints import fingerprint


def in_a_notebook(text, **names):
    """The `make` that a cell defines."""
    names["__name__"] = "__main__"
    exec(text, names)
    return names["make"]


@pytest.mark.parametrize(
    "factory",
    [
        lambda g: lambda: {"gravity": g},
        lambda g: lambda gravity=g: gravity,
        lambda g: functools.partial(dict, gravity=np.full(5000, g)),
        lambda g: argparse.Namespace(gravity=g).__repr__,
        lambda g: in_a_notebook(f"make = lambda: dict(gravity={g})"),
        lambda g: in_a_notebook("make = lambda: [G for _ in range(2)]", G=g),
        lambda g: in_a_notebook("class make:\n def step(self): return pull()\ndef pull(): return G", G=g),
        lambda g: in_a_notebook(f"class Base: gravity = {g}\nclass make(Base): pass"),
        lambda g: in_a_notebook("import functools\n@functools.cache\ndef make(): return G", G=g),
    ],
)
def test_the_values_that_code_holds_or_reads_tell_it_apart(factory):
    assert fingerprint(factory(1.0)) == fingerprint(factory(1.0)) != fingerprint(factory(2.0))


def test_what_the_code_does_not_read_is_left_out():
    def make(seed, gravity):
        names = {"args": argparse.Namespace(seed=seed, g=gravity), "table": {"seed": seed, "g": gravity}}
        incidental = {"rng": np.random.default_rng(seed), "lock": threading.Lock()}
        return fingerprint(
            in_a_notebook("make = lambda: (args.g, table['g'], rng.normal, lock)", **names, **incidental)
        )

    assert make(0, 1.0) == make(1, 1.0) != make(0, 2.0)


def test_a_variable_of_the_process_counts_if_the_code_reads_it(monkeypatch):
    def make(name, value):
        monkeypatch.setenv(name, value)
        return fingerprint(lambda: os.environ.get("GRAVITY"))

    assert make("GRAVITY", "1") == make("OTHER", "1") != make("GRAVITY", "2")


def test_a_file_counts_with_its_neighbours_and_data_but_not_its_place_or_comments(tmp_path, monkeypatch):
    def of(place, pay="1", level="a", tail=""):
        (folder := tmp_path / place).mkdir()
        (folder / "task.py").write_text(f"def make():\n    import pay_rules\n    return pay_rules.PAY\n{tail}")
        (folder / "pay_rules.py").write_text(f"PAY = {pay}")
        (folder / "level.txt").write_text(level)
        monkeypatch.syspath_prepend(folder)
        name = f"{folder}/task.py:make"
        return fingerprints({"environment": name, "env.level": folder / "level.txt", "env.size": 3}, name)

    first = of("first")
    assert first.keys() == {"environment", "env.level"}
    assert of("moved", tail="# A remark.\nif __name__ == '__main__':\n    print(1)") == first
    assert of("neighbour", pay="100")["environment"] != first["environment"]
    assert of("patching", tail="import math; math.tau")["environment"] != first["environment"]
    assert of("data", level="b")["env.level"] != first["env.level"]


def test_what_a_named_file_counts_as_it_runs_is_left_out(tmp_path):
    (tmp_path / "task.py").write_text("MADE = []\ndef make(): MADE.append(1)")
    name = f"{tmp_path}/task.py:make"
    before = fingerprints({"environment": name}, name)
    imports.load(name)()
    assert fingerprints({"environment": name}, name) == before


def test_what_is_registered_under_a_gymnasium_id_counts(monkeypatch):
    gymnasium = pytest.importorskip("gymnasium")

    def of(gravity):
        spec = gymnasium.envs.registration.EnvSpec("Own-v0", gymnasium.spec("Pendulum-v1").entry_point)
        spec.kwargs = {"g": gravity}
        monkeypatch.setitem(gymnasium.registry, "Own-v0", spec)
        return fingerprints({"environment": "gymnasium/Own-v0"}, "gymnasium/Own-v0")

    assert of(1.0) == of(1.0) != of(2.0)


@pytest.mark.slow
def test_another_process_gives_the_same_fingerprints():
    files = [TESTS / "toys.py", TESTS / "sims.py", TESTS / "trivial.py", TESTS / "released_penalty_ppo.py"]
    program = (
        "import sys, ast; from shoal.support import imports, fingerprints\n"
        "for file in sys.argv[1:]:\n"
        "    for name in (node.name for node in ast.parse(open(file).read()).body if hasattr(node, 'name')):\n"
        "        print(name, fingerprints.fingerprint(imports.load(f'{file}:{name}')))"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", program, *files], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first.splitlines() == second.splitlines() and len(first.splitlines()) > 20
