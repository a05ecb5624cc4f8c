"""The checks before a launch, and the well-known faults that a launch trains in spite of."""

import json

import pytest

from tests.lab import wait_until
from tests.runner.doctor.doctor_lab import (
    JOB,
    NO_TORCH,
    TRAIN,
    WAITING,
    cluster_toml,
    doctor,
    faults,
    let_go,
    limit_files,
    plain_job,
)


def wrapper(lab):
    return f'#!/bin/sh\nexec {lab.python} "$@"\n'


def run_detached(lab):
    """What the launch and the ranks printed. A waiting script outlives its SSH login: sighup-on-disconnect."""
    launch = lab.rankdeck("run", "--detach", check=True)
    wait_until(lambda: not any(host.run("ss", "-Htn", "sport", "22").stdout for host in lab.hosts))
    let_go(lab)

    def state():
        return json.loads(lab.rankdeck("runs", "--json").stdout)["runs"][0]["state"]

    wait_until(lambda: state() in ("succeeded", "failed"), timeout=120)
    log = lab.rankdeck("logs").stdout
    assert state() == "succeeded", log
    return launch.stderr, log


@pytest.mark.slow
def test_a_cluster_that_plain_torchrun_fails_on_is_healthy_and_trains(lab):
    """Every test host maps its name to 127.0.1.1 and knows no peer's, which is hostname-loopback,
    c10d-host-not-recognised and peer-hostname-unresolvable. The script takes no --local-rank."""
    n1, n2, n3 = lab.hosts
    # env-not-activated: conda that no login activates, and a PATH that .bashrc sets after its early return.
    n1.write("miniconda3/envs/ml/bin/python", wrapper(lab), 0o755)
    n2.write("miniforge3/bin/python", wrapper(lab), 0o755)
    n3.write("tools/python", wrapper(lab), 0o755)
    n3.write(".bashrc", (n3.home / ".bashrc").read_text() + 'export PATH="$HOME/tools:$PATH"\n')
    # ifname-not-found, master-addr-wrong, rdzv-id-mismatch and node-never-joined, from a guide's exports.
    exports = "GLOO_SOCKET_IFNAME=Ethernet MASTER_ADDR=127.0.0.1 PET_RDZV_ID=other PET_STANDALONE=1 PET_NNODES=4"
    n1.write(".ssh/environment", "\n".join(exports.split()) + "\n")
    # wrong-interface: the same private bridge on two nodes.
    for host in (n1, n2):
        bridge = "link add br-3c1d9e7a52b0 type bridge\naddress add 172.19.0.1/16 dev br-3c1d9e7a52b0\n"
        host.root("ip", "-batch", "-", input=bridge + "link set br-3c1d9e7a52b0 up\n")
    # ip-family-mismatch: one name that resolves to IPv6.
    (n2.etc / "hosts").write_text("127.0.0.1 localhost\n::1 localhost n2\n")
    # port-in-use on the first node, and fd-limit.
    n3.popen(NO_TORCH, "-m", "http.server", "29500")
    wait_until(lambda: ":29500" in n3.run("ss", "-ltn").stdout)
    limit_files(n2, "64:8192")
    # c10d-ignores-node-rank: rank 0 sorts last. path-missing-on-worker: each node has its own folder.
    job = JOB + 'nodes = ["n3", "n1", "n2"]'
    toml = cluster_toml(lab, job, "", n1='workdir = "~/final project"', n2='workdir = "/tmp/elsewhere"')
    lab.project({"train.py": WAITING, "cluster.toml": toml})

    assert doctor(lab) == []
    said, log = run_detached(lab)
    assert "warning" not in said and "info" not in said
    for rank, node in enumerate(("n3", "n1", "n2")):
        assert f"{node} is rank {rank}, sum 3, may open True" in log


@pytest.mark.slow
def test_gpus_are_found_without_nvidia_smi_on_path(make_lab):
    lab = make_lab(1)
    lab["n1"].gpus("wsl2")
    lab["n1"].write("lib/wsl/lib/nvidia-smi", '#!/bin/sh\necho sees "$CUDA_VISIBLE_DEVICES"\n', 0o755)
    lab["n1"].root("mount", "-t", "overlay", "-o", "lowerdir=/home/ops/lib:/usr/lib", "overlay", "/usr/lib")
    script = "import subprocess; subprocess.run('nvidia-smi', check=True)"
    lab.project({"train.py": script, "cluster.toml": cluster_toml(lab, plain_job(), NO_TORCH)})
    assert faults(doctor(lab)) == {}
    assert "sees 0" in run_detached(lab)[1]


def test_an_error_blocks_the_launch_until_it_is_forced(make_lab):
    lab = make_lab(2)
    toml = cluster_toml(lab, plain_job(), NO_TORCH, n2='env = { GLOO_SOCKET_IFNAME = "nosuch0" }')
    lab.project({"train.py": "print('trained')", "cluster.toml": toml})
    blocked = lab.rankdeck("run")
    assert blocked.returncode == 1 and "error ifname-not-found on n2" in blocked.stderr
    assert "trained" not in blocked.stdout
    wait_until(lambda: not any(host.processes() for host in lab.hosts), what="the keepers to end")
    forced = lab.rankdeck("run", "--force")
    assert forced.returncode == 0 and forced.stdout.count("trained") == 2
    assert "ifname-not-found" in forced.stderr


@pytest.mark.parametrize(
    ("command", "missing"),
    [
        ("ignored.py", "the script ignored.py"),
        ("-m json.nosuch", "the module json.nosuch"),
        pytest.param("-m this", None, marks=pytest.mark.slow),
    ],
)
def test_a_script_or_module_that_will_not_be_there_blocks_the_launch(make_lab, command, missing):
    lab = make_lab(1)
    toml = cluster_toml(lab, plain_job(command), NO_TORCH)
    lab.project({"ignored.py": "", ".gitignore": "ignored.py", "cluster.toml": toml})
    result = lab.rankdeck("run")
    assert result.returncode == bool(missing), result.stderr
    assert not missing or f"error path-missing-on-worker on n1: {missing} is missing" in result.stderr


@pytest.mark.parametrize("command", ["train.py", pytest.param("-m train", marks=pytest.mark.slow)])
def test_a_script_that_sync_is_about_to_remove_is_missing(make_lab, command):
    lab = make_lab(1)
    project = lab.project({"train.py": "", "cluster.toml": cluster_toml(lab, plain_job(command), NO_TORCH)})
    lab.rankdeck("sync", check=True)
    (project / "train.py").rename(project / "main.py")
    assert faults(doctor(lab)) == {("path-missing-on-worker", "n1"): "error"}


def test_a_cpu_torch_blocks_a_script_that_asks_for_nccl(make_lab):
    lab = make_lab(1)
    lab.project({"train.py": TRAIN.replace('"gloo"', '"nccl"'), "cluster.toml": cluster_toml(lab, JOB)})
    result = lab.rankdeck("run")
    assert result.returncode == 1
    assert "error cpu-only-torch on n1" in result.stderr and "train.py:4 asks for the nccl" in result.stderr


@pytest.mark.slow
def test_a_warning_is_shown_and_the_job_trains(make_lab):
    lab = make_lab(2)
    lab["n2"].gpus("laptop")
    lab.project({"train.py": TRAIN, "cluster.toml": cluster_toml(lab, JOB)})
    said, log = run_detached(lab)
    assert "warning cpu-only-torch on n2" in said and "sum 2" in log
