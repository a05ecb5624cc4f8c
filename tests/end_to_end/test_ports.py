"""Who can connect to a direct run's listeners. The operator's machine stands for any other on the network."""

import json
import os
import subprocess

import pytest

from rankdeck.runner.rank import preload
from tests.lab import wait_until

from .project import DDP, ORDERS, Project, order

OWN_SERVER = """
import socket, threading
server = socket.create_server(("", 8123))
threading.Thread(target=lambda: [server.accept()[0].sendall(b"hello") for _ in range(99)], daemon=True).start()
"""
# Says for each port whether a connection is reset, answered, or left open for a request.
CALLER = """
import json, socket, sys
def call(port):
    try:
        with socket.create_connection((sys.argv[1], port), timeout=3) as connection:
            return connection.recv(5).decode(errors="replace") or "closed"
    except TimeoutError:
        return "open"
    except ConnectionResetError:
        return "reset"
print(json.dumps({port: call(int(port)) for port in sys.argv[2:]}))
"""
STORE_CLIENT = """
import datetime, sys, torch.distributed as dist
store = dist.TCPStore(sys.argv[1], 29500, timeout=datetime.timedelta(seconds=2))
store.set("key", "value")
print(store.get("key"))
"""


def listeners(host):
    """The address of each TCP port that listens, sshd's aside."""
    places = [line.split()[3].rpartition(":") for line in host.root("ss", "-Hltn").stdout.splitlines()]
    return {int(port): address for address, _, port in places if port != "22"}


def training_ports(project, host):
    """The ports that another machine can reach by IPv4, the keeper's aside."""
    keeper, unreachable = project.record(host)["keeper_port"], ("127.0.0.1", "[::]", "[::1]")
    return [port for port, address in listeners(host).items() if port != keeper and address not in unreachable]


def call(caller, host, ports):
    answers = caller.run("python3", "-c", CALLER, host.address, *map(str, ports)).stdout
    return {int(port): answer for port, answer in json.loads(answers).items()}


@pytest.mark.parametrize("libuv", ["1", pytest.param("0", marks=pytest.mark.slow)])
def test_only_the_runs_nodes_reach_the_store_and_gloo(make_lab, libuv):
    lab = make_lab(2)
    n1, n2 = lab.hosts
    project = Project(lab, OWN_SERVER + DDP, env={"USE_LIBUV": libuv})
    project.start()
    for host, count in ((n1, 3), (n2, 2)):
        answers = call(lab.operator, host, training_ports(project, host))
        assert len(answers) == count and answers.pop(8123) == "hello" and set(answers.values()) == {"reset"}
    assert call(n2, n1, [29500]) == {29500: "open"}
    assert f"refused a connection from {lab.operator.address}" in project.log(n2)
    # A new group needs the store and new listeners.
    for host in lab.hosts:
        order(host, "import threading; threading.Thread(target=lambda: print('NEW', dist.new_group().size())).start()")
    project.await_log(n1, "NEW 2")
    assert project.runs()[0]["state"] == "running"


@pytest.mark.slow
def test_a_job_can_admit_another_machine_or_all(make_lab):
    lab = make_lab(2)
    for admitted in (f"10.9.9.9, {lab.operator.address}", "any"):
        Project(lab, DDP, env={"RANKDECK_ADMIT": admitted}).start()
        assert lab.operator.run(lab.python, "-c", STORE_CLIENT, lab["n1"].address).stdout == "b'value'\n"
        lab.rankdeck("stop", check=True)


@pytest.mark.slow
def test_ranks_may_talk_over_a_second_network_that_the_job_names(make_lab):
    lab = make_lab(2)
    for number, host in enumerate(lab.hosts, 1):
        host.root("ip", "addr", "add", f"10.88.0.{number}/24", "dev", "eth0", "label", "eth0:fast")
    nodes = {host.name: {"address": host.address} for host in lab.hosts}
    project = Project(lab, DDP, nodes, env={"GLOO_SOCKET_IFNAME": "eth0:fast"})
    project.start("--force")
    assert "10.88.0.2" in listeners(lab["n2"]).values()


def test_a_run_on_one_machine_listens_only_on_loopback_and_still_answers_to_its_address(make_lab):
    lab = make_lab(1)
    (host,) = lab.hosts
    script = f"import os\nos.environ['MASTER_ADDR'] = {host.address!r}\n{DDP}"
    project = Project(lab, script, {"n1": {"nproc": 2}})
    project.start()
    found = listeners(host)
    assert 29500 in found and len(found) == 4 and set(found.values()) <= {"127.0.0.1", "[::ffff:127.0.0.1]"}


def test_a_node_that_cannot_load_the_library_trains_with_a_warning(make_lab):
    lab = make_lab(2)
    lab["n2"].write(".ssh/environment", "XDG_CACHE_HOME=/home/ops/with space\n")
    project = Project(lab)
    project.start()
    finding = project.await_finding("ports-open")
    assert finding["node"] == "n2" and "a space" in finding["evidence"]


@pytest.mark.slow
def test_only_the_runs_nodes_reach_open_mpi(make_lab):
    lab = make_lab(2)
    # Open MPI accepts connections only during its calls.
    script = """
from mpi4py import MPI
print("training: restarts 0,", MPI.COMM_WORLD.allreduce(1))
while not MPI.COMM_WORLD.Iprobe():
    time.sleep(0.01)
"""
    project = Project(lab, ORDERS + script, launcher="mpirun")
    project.start()
    for host in lab.hosts:
        ports = training_ports(project, host)
        assert set(call(lab.operator, host, ports).values()) == {"reset"} and training_ports(project, host) == ports


# Making a communicator's id needs no GPU, and starts the listener of NCCL's root.
NCCL_ROOT = """
import ctypes, sys
assert ctypes.CDLL(sys.argv[1]).ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0
sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.skipif("RANKDECK_TEST_NCCL" not in os.environ, reason="RANKDECK_TEST_NCCL names no libnccl.so.2")
def test_only_admitted_machines_reach_the_real_nccl(make_lab):
    library = os.environ["RANKDECK_TEST_NCCL"]
    lab = make_lab(2, expose=[os.path.dirname(library)])
    n1, n2 = lab.hosts
    env = {"LD_PRELOAD": preload.LIBRARY, preload.ADMIT: n2.address, "NCCL_SOCKET_IFNAME": "=eth0"}
    n1.popen(lab.python, "-c", NCCL_ROOT, library, env=env, stdin=subprocess.PIPE)
    (port,) = wait_until(lambda: listeners(n1))
    assert [call(caller, n1, [port])[port] for caller in (lab.operator, lab.operator, n2)] == ["reset", "reset", "open"]
