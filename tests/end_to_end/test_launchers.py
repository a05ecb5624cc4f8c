"""Open MPI and containers, with the same start, stop, logs and clean-up as torchrun."""

import pytest

from .podman import containers, give_podman
from .project import DDP, ORDERS, Project, order, ranks, temporary_files

MPI = f"""{ORDERS}
from mpi4py import MPI

world = MPI.COMM_WORLD
assert (world.rank, world.size) == (RANK, int(os.environ["WORLD_SIZE"]))
print(f"training: restarts {{RESTARTS}}, sum {{world.allreduce(world.rank)}} in {{os.getcwd()}} {{sys.argv[1:]}}")
while not world.allreduce(os.path.exists("done")):
    obey()
    time.sleep(0.2)
"""
ONLY_WHAT_RANKS_NEED = """
table inet f { chain input { type filter hook input priority 0; policy drop;
    iif lo accept; ct state established accept; tcp dport { 22, 29500, 32768-60999 } accept; }; }
"""


def test_mpirun_needs_no_ssh_between_nodes_and_uses_each_nodes_interface(lab):
    for step in (["eth0", "down"], ["eth0", "name", "enp4s0"], ["enp4s0", "up"]):
        lab["n3"].root("ip", "link", "set", *step)
    for host in lab.hosts:
        host.root("sh", "-c", "ip link add docker0 type bridge && ip addr add 172.17.0.1/16 dev docker0")
        host.root("ip", "link", "set", "docker0", "up")
        host.firewall(ONLY_WHAT_RANKS_NEED)
    nodes = {"n1": {}, "n2": {"workdir": "~/other place", "nproc": 2}, "n3": {}}
    project = Project(lab, MPI, nodes, launcher="mpirun", restarts=1)
    project.start("--", "a b", "$x")
    assert " 2 |training: restarts 0, sum 6 in /home/ops/other place ['a b', '$x']" in project.log(lab["n2"])
    order(lab["n3"], "raise KeyError('lost')")
    project.await_training(2)
    lab["n1"].write("rankdeck/project/done", "")
    run = project.await_state("succeeded")
    assert [(finding["node"], finding["summary"]) for finding in run["findings"]] == [
        ("n3", "attempt 1: rank 3 raised KeyError: 'lost'")
    ]
    project.await_nothing_left()
    assert not any(map(temporary_files, lab.hosts))


@pytest.mark.slow
def test_mpirun_stops_cleanly_on_nodes_that_are_one_machine(make_lab):
    lab = make_lab(1)
    project = Project(lab, MPI, {"a": {"host": "n1"}, "b": {"host": "n1"}}, launcher="mpirun")
    lab.rankdeck("run", "--detach", check=True)
    project.await_log(lab["n1"], " 1 |training: restarts 0, sum 1")
    lab.rankdeck("stop", check=True)
    assert not ranks(lab["n1"])
    project.await_nothing_left()


def test_ranks_run_in_containers_that_stop_removes(make_lab):
    lab = make_lab(2)
    for host in lab.hosts:
        give_podman(lab, host)
    script = DDP.replace("dist.init_", "print(open('/marker').read().strip(), os.environ['MY_TOKEN']); dist.init_")
    nodes = {"n1": {}, "n2": {"workdir": "~/a, b"}}
    project = Project(
        lab, script.replace("~/order", "order"), nodes, container="localhost/trainer", env={"MY_TOKEN": "t"}
    )
    project.start()
    assert "|inside t" in project.log(lab["n2"])
    assert [len(containers(host)) for host in lab.hosts] == [1, 1]
    assert "train.py" in lab.rankdeck("stacks", check=True).stdout
    lab.rankdeck("stop", check=True)
    for host in lab.hosts:
        assert not containers(host)
        assert "train.py" not in host.root("ps", "-eo", "args").stdout


def test_docker_desktop_is_refused_with_the_reason(make_lab):
    lab = make_lab(1)
    lab["n1"].write("bin/docker", "#!/bin/sh\necho 'Docker Desktop [name=seccomp]'\n", 0o755)
    lab["n1"].write("bin/sh", '#!/bin/sh\nexec /bin/sh "$@"\n', 0o755)
    lab["n1"].write(".bashrc", "PATH=~/bin\n")
    Project(lab, DDP, container="image")
    result = lab.rankdeck("run")
    assert result.returncode == 1 and "Docker Desktop's host network" in result.stderr
    result = lab.rankdeck("net")
    assert result.returncode == 1 and "error docker-bridge-network on n1" in result.stdout
