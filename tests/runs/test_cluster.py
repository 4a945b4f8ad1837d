"""Two processes on this machine, which bind and connect to loopback only."""

import ipaddress
import os
import socket

import jax
import psutil
import pytest
from families import FAMILIES
from support import PLUMBING, assert_close_weights, in_ci, lines, start, train, wait_until

import shoal
from shoal.storage.run import checkpoint_steps
from shoal.training.machine.cluster import Cluster


def start_pair(request, out, each=("", ""), slurm=False):
    """`each` holds the words that only one process is given."""
    # JAX's CPU collectives use the address of the host's name, and offer no choice.
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip("this machine's name does not resolve to loopback")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    algorithm, env, settings = request
    foreign = ("JAX_NUM_CPU_DEVICES", "JAX_COORDINATOR", "SLURM")
    common = {
        key: value for key, value in os.environ.items() if not key.startswith(foreign) and "proxy" not in key.lower()
    }
    processes = []
    for index, own in enumerate(each):
        words = [algorithm, env, *f"{settings} eval.absolute_episodes=0 {own}".split(), "--out", out, "--resume"]
        flags = ["--coordinator", f"127.0.0.1:{port}", "--num-processes", 2, "--process-id", index]
        variables = step("localhost", index) | {"JAX_COORDINATOR_PORT": str(port)} if slurm else {}
        processes.append(start("train", *words, *([] if slurm else flags), env=common | variables))
    return processes


def step(nodes, index=0):
    """Slurm's variables for one of two tasks."""
    numbers = {"JOB_ID": 77, "STEP_ID": 0, "STEP_NUM_TASKS": 2, "NTASKS": 2, "PROCID": index, "LOCALID": index}
    return {f"SLURM_{name}": str(value) for name, value in (numbers | {"STEP_NODELIST": nodes}).items()}


def finish(processes):
    try:
        return [(process.communicate(timeout=180)[1], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(["ppo"], ["ppo", "sac", "es"]))
def test_two_processes_agree_with_one_on_two_devices(name, tmp_path):
    budget, (algorithm, env, settings) = "steps=300 eval.every=200", FAMILIES[name]
    outcomes = finish(start_pair((algorithm, env, f"{settings} {budget}"), tmp_path / "two"))
    assert [status for _, status in outcomes] == [0, 0], outcomes
    train(algorithm, env, f"{settings} {budget} devices=2", tmp_path / "one")
    assert_close_weights(tmp_path / "one", tmp_path / "two")
    assert lines(tmp_path / "two") == [pytest.approx(line, rel=1e-3, abs=1e-4) for line in lines(tmp_path / "one")]


@pytest.mark.slow
def test_under_slurm_they_listen_on_loopback_and_killing_one_ends_the_other_and_the_run_resumes(tmp_path):
    request = (*PLUMBING[:2], "steps=1600 eval.every=80")
    pair = start_pair(request, tmp_path, slurm=True)
    try:
        wait_until(lambda: checkpoint_steps(tmp_path), pair[0])
        sockets = psutil.Process(pair[0].pid).net_connections()
    finally:
        pair[1].kill()
    assert finish(pair)[0][1] != 0 and not (tmp_path / "summary.json").exists()
    listening = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening and all(ipaddress.ip_address(address).is_loopback for address in listening)
    outcomes = finish(start_pair(request, tmp_path))
    assert [status for _, status in outcomes] == [0, 0] and "Resuming" in outcomes[0][0], outcomes
    assert [line["step"] for line in lines(tmp_path)] == list(range(80, 1601, 80))
    train(*request[:2], f"{request[2]} devices=2", tmp_path / "one")
    assert_close_weights(tmp_path / "one", tmp_path)


@pytest.mark.slow
def test_processes_whose_settings_differ_are_all_refused(tmp_path):
    for message, status in finish(start_pair(PLUMBING, tmp_path / "run", each=("seed=0", "seed=1"))):
        assert status == 2 and "seed is 0 in process 0 and 1 in process 1" in message
    assert not list(tmp_path.iterdir())


def test_slurm_is_detected_and_what_is_not_covered_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "3")
    assert Cluster.find(None, None, None) == Cluster(None, 3, None) and Cluster.find(None, 1, None) is None
    with pytest.raises(shoal.UsageError, match="one seed"):
        shoal.train(settings={"num_seeds": 2}, out=tmp_path)
    with pytest.raises(shoal.UsageError, match="together"):
        shoal.train(coordinator="127.0.0.1:1", out=tmp_path)


ADDRESSES = {
    "debian08": "127.0.1.1",
    "debian09": "10.0.0.9",
    "debian10": "127.0.1.1",
    "node1": "10.0.0.1",
    "rack1-node07": "10.0.1.7",
    "localhost": "127.0.0.1",
}


class Probe:
    """A socket on a machine whose address is 10.0.0.8."""

    def __init__(self, family, kind):
        assert kind == socket.SOCK_DGRAM

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def connect(self, address):
        self.own = "10.0.0.8" if address[0].startswith("10.") else "127.0.0.1"

    def getsockname(self):
        return self.own, 50000


@pytest.fixture
def join(monkeypatch):
    """What `Cluster.join` asks of JAX under these variables, with nothing bound, connected or looked up."""

    def look_up(host, port, **_):
        return [(socket.AF_INET, socket.SOCK_DGRAM, 0, "", (ADDRESSES[host], port))]

    def joined(variables, flags=(None, None, None)):
        asked = {}
        with monkeypatch.context() as patch:
            for name in [name for name in os.environ if name.startswith(("SLURM", "JAX_COORD")) or "DEVICE" in name]:
                patch.delenv(name)
            for name, value in variables.items():
                patch.setenv(name, value)
            patch.setattr(jax.distributed, "initialize", lambda at, *_, **options: asked.update(options, address=at))
            patch.setattr(jax.config, "update", lambda *_: None)
            patch.setattr(socket, "getaddrinfo", look_up)
            patch.setattr(socket, "socket", Probe)
            Cluster.find(*flags).join(None)
        return asked

    return joined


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
def test_slurm_tasks_share_out_the_gpus_of_their_node(layout, place, variables, devices, join):
    slurm = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_TASKS_PER_NODE": layout, "SLURM_LOCALID": str(place)}
    assert join(step("node[1-2]") | slurm | variables)["local_device_ids"] == devices


@pytest.mark.parametrize(
    ("nodes", "found_at", "listens_on"),
    [
        ("node1", "127.0.0.1", "127.0.0.1"),
        ("node1,node2", "node1", "node1"),
        ("node[1,5-7],login", "node1", "node1"),
        ("rack[1-2]-node[07-11]", "rack1-node07", "rack1-node07"),
        ("debian[08-09]", "debian08", "10.0.0.8"),
    ],
)
def test_under_slurm_the_coordinator_listens_on_the_jobs_own_address(nodes, found_at, listens_on, join):
    first, second = join(step(nodes)), join(step(nodes, index=1))
    assert (first["coordinator_bind_address"] or "").startswith(f"{listens_on}:")
    port = first["coordinator_bind_address"].rpartition(":")[2]
    assert first["address"] == second["address"] == f"{found_at}:{port}"
    assert join(step(nodes) | {"SLURM_STEP_ID": "1"})["address"] != first["address"]


def test_under_slurm_an_address_that_cannot_be_found_is_refused_unless_it_is_given(join):
    with pytest.raises(shoal.UsageError, match="JAX_COORDINATOR_BIND_ADDRESS"):
        join(step("debian[08,10]"))
    chosen = {"JAX_COORDINATOR_BIND_ADDRESS": "10.0.0.8:99", "JAX_COORDINATOR_PORT": "99"}
    asked = join(step("debian[08,10]") | chosen)
    assert (asked["address"], asked["coordinator_bind_address"]) == ("debian08:99", "10.0.0.8:99")
    with pytest.raises(shoal.UsageError, match="SLURM_PROCID is not set"):
        join({"SLURM_STEP_NUM_TASKS": "2"})


@pytest.mark.parametrize("host", ["node1", "localhost", "127.0.0.1", "[::1]"])
def test_the_coordinator_listens_on_the_address_that_it_is_given(host, join):
    assert join({}, (f"{host}:29500", 2, 0))["coordinator_bind_address"] == f"{host}:29500"


def test_a_name_that_hides_loopback_is_refused(join):
    with pytest.raises(shoal.UsageError, match="as an IP address"):
        join({}, ("debian08:29500", 2, 0))
