"""Two processes on this machine, which bind and connect to loopback only."""

import ipaddress
import os
import socket

import jax
import pytest
from families import FAMILIES
from support import assert_close_weights, lines, start, train, wait_until

import shoal
from shoal.storage.run import checkpoint_steps
from shoal.training.machine.cluster import Cluster

pytestmark = pytest.mark.slow


def start_pair(name, settings, out):
    # JAX's CPU collectives use the address of the host's name, and offer no choice.
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip("this machine's name does not resolve to loopback")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    algorithm, env, own = FAMILIES[name]
    environment = {
        key: value for key, value in os.environ.items() if key != "JAX_NUM_CPU_DEVICES" and "proxy" not in key.lower()
    }
    arguments = [
        "train",
        algorithm,
        env,
        *f"{own} eval.absolute_episodes=0 {settings}".split(),
        "--out",
        out,
        "--resume",
    ]
    arguments += ["--coordinator", f"127.0.0.1:{port}", "--num-processes", 2]
    return [start(*arguments, "--process-id", index, env=environment) for index in range(2)]


def finish(processes):
    try:
        return [(process.communicate(timeout=180)[1], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("name", ["ppo", "sac", "es"])
def test_two_processes_agree_with_one_on_two_devices(name, tmp_path):
    budget, (algorithm, env, settings) = "steps=300 eval.every=200", FAMILIES[name]
    outcomes = finish(start_pair(name, budget, tmp_path / "two"))
    assert [status for _, status in outcomes] == [0, 0], outcomes
    train(algorithm, env, f"{settings} {budget} devices=2", tmp_path / "one")
    assert_close_weights(tmp_path / "one", tmp_path / "two")
    assert lines(tmp_path / "two") == [pytest.approx(line, rel=1e-3, abs=1e-4) for line in lines(tmp_path / "one")]


def test_killing_one_ends_the_other_and_the_run_resumes(tmp_path):
    settings = "steps=3200 eval.every=320"
    pair = start_pair("ppo", settings, tmp_path)
    try:
        wait_until(lambda: checkpoint_steps(tmp_path), pair[0])
    finally:
        pair[1].kill()
    assert finish(pair)[0][1] != 0 and not (tmp_path / "summary.json").exists()
    outcomes = finish(start_pair("ppo", settings, tmp_path))
    assert [status for _, status in outcomes] == [0, 0] and "Resuming" in outcomes[0][0], outcomes
    assert [line["step"] for line in lines(tmp_path)] == list(range(320, 3201, 320))


def test_slurm_is_detected_and_what_is_not_covered_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "3")
    assert Cluster.find(None, None, None) == Cluster(None, 3, None) and Cluster.find(None, 1, None) is None
    with pytest.raises(shoal.UsageError, match="one seed"):
        shoal.train(settings={"num_seeds": 2}, out=tmp_path)
    with pytest.raises(shoal.UsageError, match="together"):
        shoal.train(coordinator="127.0.0.1:1", out=tmp_path)


@pytest.fixture
def joined(monkeypatch):
    """What `Cluster.join` asks of JAX, with nothing bound, connected or looked up."""
    asked = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: asked.update(options))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    addresses = {"node1": "127.0.1.1", "node2": "10.0.0.2", "localhost": "127.0.0.1", "127.0.0.1": "127.0.0.1"}
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: [(0, 0, 0, "", (addresses[host], 0))])
    for name in [name for name in os.environ if name.startswith("SLURM") or "DEVICE" in name]:
        monkeypatch.delenv(name)
    return asked


@pytest.mark.parametrize(
    ("layout", "place", "variables", "devices"),
    [
        ("1(x2)", 0, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [0, 1, 2, 3]),
        ("1(x2)", 0, {}, []),  # JAX then hides none.
        ("4(x2)", 3, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [3]),
        ("2(x4)", 1, {"ROCR_VISIBLE_DEVICES": "0,1,2,3"}, [2, 3]),
        ("4(x2)", 3, {"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_ON_NODE": "4"}, [0]),
        ("2(x4)", 1, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ("1(x2),3", 0, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [0]),
        ("1(x2)", 0, {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "JAX_LOCAL_DEVICE_IDS": "2"}, None),
    ],
)
def test_slurm_tasks_share_out_the_gpus_of_their_node(layout, place, variables, devices, joined, monkeypatch):
    slurm = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_TASKS_PER_NODE": layout, "SLURM_LOCALID": str(place)}
    for name, value in (slurm | variables).items():
        monkeypatch.setenv(name, value)
    Cluster.find(None, None, None).join(None)
    assert joined.get("local_device_ids") == devices and joined["coordinator_bind_address"] is None


@pytest.mark.parametrize("host", ["node1", "node2", "localhost", "127.0.0.1", "[::1]"])
def test_the_coordinator_listens_widely_only_if_its_name_hides_loopback(host, joined, capsys):
    Cluster.find(f"{host}:29500", 2, 0).join(None)
    assert joined["coordinator_bind_address"] == (None if host == "node1" else f"{host}:29500")
    assert ("all addresses" in capsys.readouterr().err) == (host == "node1")
