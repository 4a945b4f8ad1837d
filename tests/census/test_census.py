"""The census's own machinery, and whether its table still lists what the suites offer."""

import importlib

import pytest
from census import run, table

TROUBLE = """
import os, time, shoal

def ids():
    return ["gymnax/" + task for task in ("crash", "hang", "absent", "wrong", "fine")] + ["brax/other"]

def compare(name):
    if "crash" in name:
        os._exit(7)
    if "hang" in name:
        time.sleep(600)
    if "absent" in name:
        raise shoal.UsageError(f"Cannot make {name}: a | b")
    assert "fine" in name, "the reward differs"
"""


@pytest.mark.parametrize("suite", table.PACKAGES)
def test_the_table_lists_the_tasks_that_the_suite_offers_and_none_differs(suite):
    """If this fails after an upgrade, run `make census`."""
    offered = importlib.import_module(run.module_of(suite)).ids()
    _, tasks = table.read()[suite]
    assert {f"{suite}/{task}" for task in tasks} == {name for name in offered if name.startswith(f"{suite}/")}
    assert not [task for task, (outcome, _) in tasks.items() if outcome == "differs"]


def test_the_census_survives_a_crash_and_a_hang_and_its_table_reads_back(tmp_path, monkeypatch):
    (tmp_path / "trouble.py").write_text(TROUBLE)
    monkeypatch.syspath_prepend(tmp_path)

    class Impatient(run.Worker):
        def call(self, function, *arguments):
            self._seconds = 0.1 if "gymnax/hang" in arguments else 600
            return super().call(function, *arguments)

    worker = Impatient("trouble")
    try:
        tasks = run.survey("gymnax", worker)
    finally:
        worker.close()
    assert tasks == {
        "crash": ("differs", "Its process died with status 7."),
        "hang": ("differs", "No result in 0.1 seconds."),
        "absent": ("refused", "Cannot make: a | b"),
        "wrong": ("differs", "AssertionError: the reward differs"),
        "fine": ("matches", ""),
    }
    suites = {"gymnax": ("With gymnax 1.", tasks), "jaxmarl": ("With jaxmarl 2.", {"humanoid_9|8": ("matches", "")})}
    table.write(suites, tmp_path / "census.md")
    assert table.read(tmp_path / "census.md") == suites
    assert "| All | 2 | 1 | 3 |" in (tmp_path / "census.md").read_text()
