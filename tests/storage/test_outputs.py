"""What commands leave behind when the disk fills, when they are refused, and when an environment wanders off."""

import contextlib
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
from support import TESTS
from watched import Static

import shoal
from shoal.cli import main
from shoal.storage.recording import Recording, RecordingWriter, Variable


@pytest.fixture(scope="module")
def run(trained):
    settings = "net.hidden=[4] num_envs=2 algo.rollout_length=4 steps=1 eval.episodes=1"
    return trained("ppo", f"{TESTS / 'watched.py'}:Static", settings)


@pytest.fixture(scope="module")
def recording(run, tmp_path_factory):
    return shoal.record(run, tmp_path_factory.mktemp("recorded") / "a.h5", episodes=12, trust=True)


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def limited(size, *words):
    """Runs a command in a process that can write no file larger than `size`."""
    code = f"import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size})); "
    code += "runpy.run_module('shoal', run_name='__main__')"
    uncached = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}  # The limit would cut its entries short.
    command = [sys.executable, "-B", "-c", code, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=uncached)


def contents(*folders):
    return {path: path.is_file() and path.read_bytes() for folder in folders for path in folder.rglob("*")}


@pytest.mark.slow
def test_finished_episodes_survive_a_full_disk(run, recording, tmp_path):
    done = limited(recording.stat().st_size * 3 // 4, "record", run, "--episodes", 12, "--out", tmp_path / "a.h5")
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    count = int(re.fullmatch(r"shoal: Could not write .* the first (\d+) episode.*", done.stderr.splitlines()[-1])[1])
    assert 0 < count < 12
    np.testing.assert_array_equal(
        xarray.open_dataset(tmp_path / "a.h5").observation, xarray.open_dataset(recording).observation[:count]
    )
    with Recording(tmp_path / "a.h5") as opened:
        assert opened.lengths.tolist() == [10] * count


@pytest.mark.parametrize(("version", "message"), [(None, "not a shoal recording"), (99, "Upgrade shoal")])
def test_a_refused_recording_can_be_replaced_while_its_error_is_kept(version, message, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["length"] = [1]
        file.attrs.update({"format_version": version} if version else {})
    with pytest.raises(shoal.UsageError) as kept:
        Recording(tmp_path / "a.h5")
    h5py.File(tmp_path / "a.h5", "w").close()
    assert message in str(kept.value)


@pytest.mark.slow
def test_wherever_the_disk_fills_the_recording_holds_whole_episodes(tmp_path):
    rng, counts = np.random.default_rng(0), set()
    episodes = [rng.random((3 + index, 200) if index < 3 else (3 + index, 200, 2)) for index in range(6)]
    for size in range(0, 200_000, 4999):
        path, count = tmp_path / f"{size}.h5", 0
        with (
            files_limited_to(size),
            contextlib.suppress(OSError),
            contextlib.closing(RecordingWriter(path, {})) as file,
        ):
            for values in episodes:
                text = np.array([f"{count}" * 500], object)
                file.append({"x": Variable(values, ("time",)), "text": Variable(text)})
                count += 1
        counts.add(count)
        assert path.exists() == (count > 0)
        if count:
            with xarray.open_dataset(path) as data:
                assert data.text.values.ravel().tolist() == [f"{index}" * 500 for index in range(count)]
                assert data.x.sum().item() == pytest.approx(sum(values.sum() for values in episodes[:count]))
    assert counts == set(range(7))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["record", "render", "report", "inspect"])
def test_a_full_disk_leaves_nothing_in_the_way_of_a_retry(command, run, recording, tmp_path, capsys):
    words = {
        "record": [run, "--out", tmp_path / "new/a.h5"],
        "render": [run, "--out", tmp_path / "new/a.gif"],
        "report": [run, "--out", tmp_path / "new/a.html", "--export", tmp_path / "x/y", "--marl-eval", tmp_path / "j"],
        "inspect": [recording, "--out", tmp_path / "new/a.html", "--export", tmp_path / "x/y"],
    }[command]
    with files_limited_to(3000 if command == "render" else 30_000):
        status = main([command, *map(str, words)])
    assert status == 1 and "Nothing was written. Free some space" in capsys.readouterr().err
    assert not contents(tmp_path)
    assert main([command, *map(str, words)]) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("record RUN --silence 99 --out RUN/new/deeper/a.h5", 2),
        ("record RUN --layers nothing --out new/a.h5", 2),
        ("record RUN --out RUN/new/../config.yaml", 2),
        ("record RUN --out RUN/config.yaml/a.h5", 2),
        ("record RUN env.broken=true --out RUN/new/a.h5", 1),
        ("render RUN --episodes 2 --out RUN/new/a.gif", 2),
        ("report RUN --metric nothing --out RUN/new/a.html --marl-eval other/a.json --export RUN/figures", 2),
        ("report RUN --out new/a --marl-eval new/a", 2),
        ("report RUN --out figures --export figures", 2),
        ("report RUN --out new/a.html --export RUN/config.yaml", 2),
        ("inspect FILE --decode nothing --out RUN/new/a.html --export RUN/figures", 2),
    ],
)
def test_a_refusal_or_an_early_failure_changes_nothing(words, status, run, recording, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = contents(run, tmp_path)
    assert main([word.replace("RUN", str(run)).replace("FILE", str(recording)) for word in words.split()]) == status
    assert contents(run, tmp_path) == before


@pytest.mark.slow
def test_outputs_stay_where_they_were_asked_for(run, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    assert shoal.record(run, "here.h5") == Path("here.h5")
    assert main(["render", str(run), f"env.folder={tmp_path / 'elsewhere'}", "--out", "new/a.gif"]) == 0
    monkeypatch.chdir(tmp_path)

    def wanderer():
        monkeypatch.chdir(tmp_path / "elsewhere")
        return Static()

    assert shoal.record(run, "new/a.h5", env=wanderer) == tmp_path / "new/a.h5"
    assert {path.name for path in (tmp_path / "new").iterdir()} == {"a.gif", "a.h5"}
    assert not contents(tmp_path / "elsewhere")
