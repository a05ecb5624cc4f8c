"""A job on Open MPI 5. RANKDECK_TEST_OPEN_MPI_5 names its folder, such as a conda environment with `openmpi>=5`."""

import os

import pytest

from .project import Project, order, temporary_files
from .test_launchers import MPI, ONLY_WHAT_RANKS_NEED

FOLDER = os.environ.get("RANKDECK_TEST_OPEN_MPI_5")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FOLDER, reason="RANKDECK_TEST_OPEN_MPI_5 is not set")]


def test_three_nodes_with_their_own_interfaces_train_recover_and_leave_nothing(make_lab):
    lab = make_lab(3, expose=[FOLDER])
    for step in (["eth0", "down"], ["eth0", "name", "enp4s0"], ["enp4s0", "up"]):
        lab["n3"].root("ip", "link", "set", *step)
    for host in lab.hosts:
        host.root("sh", "-c", "ip link add docker0 type bridge && ip addr add 172.17.0.1/16 dev docker0")
        host.root("ip", "link", "set", "docker0", "up")
        host.firewall(ONLY_WHAT_RANKS_NEED)
    env = {"PATH": f"{FOLDER}/bin:/usr/bin:/bin", "LD_LIBRARY_PATH": f"{FOLDER}/lib"}
    script = MPI.replace("world = ", "print(MPI.Get_library_version()[:12])\nworld = ")
    nodes = {"n1": {}, "n2": {"workdir": "~/other place", "nproc": 2}, "n3": {}}
    project = Project(lab, script, nodes, launcher="mpirun", restarts=1, env=env)
    project.start("--", "a b", "$x")
    assert "|Open MPI v5." in project.log(lab["n3"])
    assert " 2 |training: restarts 0, sum 6 in /home/ops/other place ['a b', '$x']" in project.log(lab["n2"])
    order(lab["n3"], "raise KeyError('lost')")
    project.await_training(2)
    lab["n1"].write("rankdeck/project/done", "")
    run = project.await_state("succeeded")
    assert [finding["summary"] for finding in run["findings"]] == ["attempt 1: rank 3 raised KeyError: 'lost'"]
    project.await_nothing_left()
    assert not any(map(temporary_files, lab.hosts))
