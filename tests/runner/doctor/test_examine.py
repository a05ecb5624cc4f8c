"""`rankdeck doctor` on real test hosts, with each fault made for real."""

import io
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest

from rankdeck.runner.config import Config, Job, Node
from rankdeck.runner.doctor.examine import examine, node_facts
from rankdeck.runner.doctor.trial import try_all_reduce
from rankdeck.runner.nodes.cluster import Cluster
from tests.lab import wait_until
from tests.runner.doctor import recorded
from tests.runner.doctor.doctor_lab import (
    DROP_ALL_BUT_SSH,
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
    skipped,
)

WORKDIR = "rankdeck/project"
LATE_CLOCK = """#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *now) {
    int status = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME) now->tv_sec -= 7200;
    return status;
}"""


def checkpoint():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", bytes(range(256)) * 1000)
    return buffer.getvalue()


def plain_project(lab, jobs=None, files=None, **node_lines):
    toml = cluster_toml(lab, jobs or plain_job(), NO_TORCH, **node_lines)
    return lab.project({"train.py": "print('trained')\n", "cluster.toml": toml, **(files or {})})


def test_limits_of_machines(lab):
    n1, n2, n3 = lab.hosts
    n1.root("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "/dev/shm")
    limit_files(n1, "256:256")
    n2.run("mkdir", "small")
    n2.root("mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", "/home/ops/small")
    n2.root("mkdir", "-p", "/run/systemd/logind.conf.d")
    n2.inside("/run/systemd/logind.conf.d/a.conf").write_text("[Login]\nRemoveIPC=yes\nKillUserProcesses=yes\n")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", n3.home / "late.so", n3.write("late.c", LATE_CLOCK)], check=True)
    n3.write(".ssh/environment", "LD_PRELOAD=/home/ops/late.so\n")
    plain_project(lab, n2='workdir = "~/small/project"')
    assert faults(doctor(lab)) == {
        ("shm-too-small", "n1"): "warning",
        ("fd-limit", "n1"): "warning",
        ("disk-full-checkpoint", "n2"): "warning",
        ("logind-removeipc", "n2"): "warning",
        ("logind-kills-jobs", "n2"): "warning",
        ("clock-skew", "n3"): "warning",
    }


@pytest.mark.slow
def test_a_control_groups_memory_limit(make_lab):
    lab = make_lab(2)
    lab["n2"].memory_limit(300 << 20)
    if os.path.exists("/sys/fs/cgroup/cgroup.controllers"):
        lab["n2"].root("mount", "-t", "cgroup2", "none", "/sys/fs/cgroup")
    else:
        mounts = "mount -t tmpfs none . && cd $PWD && mkdir memory && mount -t cgroup -o memory none memory"
        lab["n2"].root("sh", "-c", mounts, cwd="/sys/fs/cgroup")
    plain_project(lab)
    assert faults(doctor(lab)) == {("host-oom-kill", "n2"): "warning"}


def test_gpus_through_the_stand_in_driver(lab):
    n1, n2, n3 = lab.hosts
    n1.gpus("desktop")
    leftover = n1.popen(NO_TORCH, "-c", "import os, time; print(os.getpid(), flush=True); time.sleep(600)")
    pid = int(leftover.stdout.readline())
    n1.gpu_state(compute=[(0, pid, 6 << 30)])
    n2.gpus("failing-driver")
    n3.gpus("server")
    n3.gpu_state(lost=[5])
    plain_project(lab, n1="nproc = 2", n2="gpus = [0]")
    findings = doctor(lab)
    assert faults(findings) == {
        ("orphan-holds-gpu", "n1"): "warning",
        ("more-ranks-than-gpus", "n1"): "warning",
        ("driver-library-mismatch", "n2"): "error",
        ("more-ranks-than-gpus", "n2"): "error",
        ("gpu-fell-off-bus", "n3"): "error",
    }
    assert any(found["fix"].endswith(f"kill {pid}") for found in findings)
    assert leftover.poll() is None


def test_files_that_the_command_names(lab):
    n1, n2, _ = lab.hosts
    n1.write(f"{WORKDIR}/last.pt", checkpoint())
    n2.write(f"{WORKDIR}/last.pt", checkpoint()[:-200])
    n1.write("data.txt", "one\ntwo\n")
    n2.write("data.txt", "one\n")
    plain_project(lab, plain_job("train.py --resume last.pt --data=/home/ops/data.txt"))
    assert faults(doctor(lab)) == {
        ("corrupt-checkpoint", "n2"): "error",
        ("no-shared-fs-resume", "n3"): "warning",
        ("uneven-inputs", "n2"): "warning",
        ("path-missing-on-worker", "n3"): "warning",
    }


def test_what_sync_will_bring_is_not_missing(lab):
    files = {"weights/last.pt": checkpoint(), "pkg/main.py": "import pkg.model", "pkg/model.py": "import json"}
    jobs = plain_job("./train.py --resume weights/last.pt") + plain_job("-m pkg.main", "module")
    plain_project(lab, jobs, files, n3="sync = false")
    findings = [found for found in doctor(lab) if found["id"] != "check-skipped"]
    assert [(found["node"], found["summary"]) for found in findings] == [
        ("n3", "the script ./train.py is missing (job train)"),
        ("n3", "the module pkg.main is missing (job module)"),
        ("n3", "weights/last.pt is not on this node (job train)"),
    ]


def test_packages_are_compared_and_the_odd_one_is_marked(lab):
    for host, version in zip(lab.hosts, ("1.0", "2.0", "2.0"), strict=True):
        host.write("lib/widget.py", "raise SystemExit('the doctor must not import this')")
        host.write(f"lib/py_widget-{version}.dist-info/METADATA", f"Name: py-widget\nVersion: {version}\n")
        host.write(f"lib/py_widget-{version}.dist-info/top_level.txt", "widget\n")
    for host in lab.hosts[:2]:
        host.write("lib/gadget.py", "")
    files = {
        "train.py": "import helper\ntry:\n    import optional\nexcept ImportError:\n    pass\n",
        "helper.py": "import widget, gadget\n",
        "requirements.txt": "py_widget>=1\n".encode("utf-16"),
    }
    plain_project(lab, plain_job(more='env = { PYTHONPATH = "/home/ops/lib" }'), files)
    assert faults(doctor(lab)) == {("version-drift", "n1"): "warning", ("package-missing", "n3"): "error"}
    shown = lab.rankdeck("doctor").stdout
    assert ["py-widget", "1.0", "*", "2.0", "2.0"] in [line.split() for line in shown.splitlines()]
    assert "helper.py:1 imports gadget" in shown


def test_unreachable_nodes_are_findings_and_the_rest_are_still_checked(make_lab):
    lab = make_lab(4)
    lab["n1"].write(".ssh/authorized_keys", "")
    lab["n2"].sshd("VersionAddendum OpenSSH_for_Windows_9.5")
    lab["n3"].firewall("table inet f { chain c { type filter hook input priority 0; tcp dport 22 reject; }; }")
    limit_files(lab["n4"], "256:256")
    plain_project(lab)
    findings = doctor(lab)
    assert faults(findings) == {
        ("ssh-auth", "n1"): "error",
        ("native-windows-torch", "n2"): "error",
        ("node-unreachable", "n3"): "error",
        ("fd-limit", "n4"): "warning",
    }
    assert "openssh-server" in findings[1]["fix"]
    assert faults(doctor(lab, "--nodes", "n1")) == {("ssh-auth", "n1"): "error"}


def test_the_trial_is_skipped_after_a_network_error(lab):
    lab["n2"].firewall(DROP_ALL_BUT_SSH)
    plain_project(lab)
    findings = doctor(lab)
    assert faults(findings) == {("ephemeral-ports-blocked", "n2"): "error"}
    assert skipped(findings) == ["the trial all-reduce was skipped: The network has an error, so it would only hang."]


def test_pythons_that_cannot_train(make_lab):
    lab = make_lab(4)
    lab["n3"].write("shadow/torch/__init__.py", "raise ImportError('undefined symbol: ncclCommRegister')")
    lab["n4"].write("shadow/torch/__init__.py", "import os; os.abort()")
    shadow = 'env = { PYTHONPATH = "/home/ops/shadow" }'
    lines = {"n1": f'python = "{NO_TORCH}"', "n2": 'python = "~/gone/python"', "n3": shadow, "n4": shadow}
    lab.project({"train.py": TRAIN, "cluster.toml": cluster_toml(lab, JOB, **lines)})
    findings = doctor(lab)
    assert faults(findings) == {
        ("env-not-activated", "n1"): "error",
        ("path-missing-on-worker", "n2"): "error",
        ("nccl-library-shadowed", "n3"): "error",
        ("torch-broken", "n4"): "error",
    }
    assert skipped(findings) == ["the trial all-reduce was skipped: There is no working torch on n1, n2, n3, n4."]


def test_each_of_several_jobs_has_its_needs_checked(lab):
    lab["n1"].popen(NO_TORCH, "-m", "http.server", "29600")
    wait_until(lambda: ":29600" in lab["n1"].run("ss", "-ltn").stdout)
    jobs = (
        plain_job(name="fixed", more='port = 29600\nnodes = ["n1", "n2"]\nmin_nodes = 1')
        + plain_job(name="typo", more='nodes = ["n2"]\nenv = { GLOO_SOCKET_IFNAME = "nosuch0" }\npass_env = ["UNSET"]')
        + '[jobs.mpi]\ncommand = "train.py"\nlauncher = "mpirun"\nnodes = ["n1"]\nenv = { PATH = "/nowhere" }\n'
    )
    lab["n1"].run("ln", "-s", NO_TORCH, "python")
    limit_files(lab["n3"], "256:256")
    plain_project(lab, jobs, n1='python = "~/python"')
    assert faults(doctor(lab)) == {
        ("port-in-use", "n1"): "error",
        ("no-quorum", None): "info",
        ("ifname-not-found", "n2"): "error",
        ("variable-unset", None): "warning",
        ("program-missing", "n1"): "error",
        ("fd-limit", "n3"): "warning",
    }
    assert faults(doctor(lab, "mpi")) == {("program-missing", "n1"): "error"}


def test_the_report_holds_no_secret(make_lab):
    lab = make_lab(1)
    # An error that quotes them, as a careless package's might.
    secrets = ("hf_written123", "passed-value-456", "argument789", "hunter2")
    lab["n1"].write("shadow/torch/__init__.py", f"raise OSError({' '.join(secrets[:3])!r})")
    job = f"""[jobs.train]
        command = "train.py --api-key {secrets[2]} --url https://me:{secrets[3]}@127.0.0.1/ --tokenizer gpt2-large"
        env = {{ HF_TOKEN = "{secrets[0]}", PYTHONPATH = "/home/ops/shadow" }}
        pass_env = ["PLAIN_NAME"]"""
    project = lab.project({"train.py": TRAIN, "notes.md": "mine", "cluster.toml": cluster_toml(lab, job)})
    result = lab.rankdeck("doctor", "--report", "page.md", env={"PLAIN_NAME": secrets[1]})
    page = (project / "page.md").read_text()
    assert "### error: torch-broken on n1" in page and "OSError: [hidden] [hidden] [hidden]" in page
    assert "gpt2-large" in page
    assert not [secret for secret in secrets if secret in page + result.stdout + result.stderr]
    for path in ("notes.md", "no/folder.md", "."):
        refused = lab.rankdeck("doctor", "--report", path)
        assert refused.returncode == 2 and "Traceback" not in refused.stderr
    assert (project / "notes.md").read_text() == "mine"


@pytest.mark.slow
def test_a_rank_that_dies_in_the_trial_is_named(make_lab):
    lab = make_lab(2)
    lab["n2"].write("shadow/sitecustomize.py", "import os\nif 'RANK' in os.environ: os._exit(7)")
    lab.project({"cluster.toml": cluster_toml(lab, "", n2='env = { PYTHONPATH = "/home/ops/shadow" }')})
    assert faults(doctor(lab)) == {("all-reduce-failed", "n2"): "error"}


@pytest.mark.slow
def test_a_run_that_is_training_is_left_alone(make_lab):
    lab = make_lab(2)
    for host in lab.hosts:
        host.gpus("desktop")
    lab.project({"train.py": WAITING, "cluster.toml": cluster_toml(lab, JOB + "port = 29500")})
    lab.rankdeck("run", "--detach", check=True)
    findings = doctor(lab)
    assert faults(findings) == {("cpu-only-torch", "n1"): "warning", ("cpu-only-torch", "n2"): "warning"}
    assert ["NCCL was not tried: The GPUs are in use" in line for line in skipped(findings)] == [True]
    let_go(lab)
    assert lab.rankdeck("attach").returncode == 0
    assert "n2 is rank 1, sum 2" in lab.rankdeck("logs").stdout


@pytest.mark.slow
def test_without_a_cluster_toml_this_machine_is_checked(make_lab):
    lab = make_lab(1)
    result = lab.rankdeck("doctor")
    assert result.returncode == 0, result.stdout
    assert "ok all-reduce: 1 rank summed a tensor on Gloo" in result.stdout
    assert result.stdout.endswith("No fault found.\n")


def local_config(folder):
    return Config("p", folder, None, {name: Node(name, local=True, python=sys.executable) for name in "ab"})


@pytest.mark.slow
@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="NCCL must fail")
async def test_where_nccl_fails_gloo_is_tried(tmp_path):
    """The nodes claim GPUs and NCCL, so that this machine's torch really is asked for it."""
    place = {"python": sys.executable, "address": "127.0.0.1", "interface": "lo"}
    case = recorded.case(recorded.node("a", spec=place), recorded.node("b", spec=place))
    async with Cluster(local_config(tmp_path)) as cluster:
        await cluster.await_first_contact()
        verdict = await try_all_reduce(cluster, Job("train", (), ("a", "b")), case, [], tunnel=None)
    assert [found.summary for found in verdict.findings] == ["a trial all-reduce on NCCL failed; Gloo works"]
    assert verdict.passed == ["all-reduce: 2 ranks summed a tensor on Gloo"]


@pytest.mark.slow
async def test_the_screen_gets_facts_for_each_node(tmp_path):
    config = local_config(tmp_path)
    async with Cluster(replace(config, nodes={"a": config.nodes["a"]})) as cluster:
        examination = await examine(cluster, None, lambda news: None)
        facts = await node_facts(cluster, "a")
    assert facts.torch == examination.facts["a"].torch and facts.torch.version.startswith("2.")
    assert "lo" in [interface.name for interface in facts.network.interfaces]
