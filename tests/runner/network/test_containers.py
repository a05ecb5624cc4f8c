"""`doctor`, `net` and `exec` for a job in containers, with real Podman."""

import json
import signal

import pytest

from tests.end_to_end.podman import containers, give_podman, write
from tests.end_to_end.project import read_until
from tests.lab import Lab, wait_until
from tests.runner.doctor.doctor_lab import JOB, NO_TORCH, TRAIN, cluster_toml, doctor, faults, plain_job, skipped
from tests.runner.network.network_lab import RESET, shut

IMAGE = 'container = "localhost/trainer"\n'


@pytest.fixture(scope="module")
def shared_lab(needs_lab):
    with Lab(2) as lab:
        for host in lab.hosts:
            give_podman(lab, host)
            write(host, ".bashrc", "PATH=~/bin:$PATH\n")
        yield lab


@pytest.fixture
def lab(shared_lab):
    """No test may leave a container behind."""
    yield shared_lab
    for host in shared_lab.hosts:
        (host.home / "bin/podman").unlink(missing_ok=True)
        wait_until(lambda host=host: not containers(host), what=f"no container on {host.name}")


def project(lab, jobs=None, python=NO_TORCH, script="print('trained')", **node_lines):
    jobs = plain_job(more=IMAGE) if jobs is None else jobs
    lab.project({"train.py": script, "cluster.toml": cluster_toml(lab, jobs, python, **node_lines)})


def alter_podman(host, old, new):
    """An engine that does otherwise than it is told."""
    loop = f'for word; do shift; [ "$word" = {old} ] && word={new}; set -- "$@" "$word"; done'
    write(host, "bin/podman", f'#!/bin/sh\n{loop}\nexec /usr/bin/podman "$@"\n', 0o755)


@pytest.mark.slow
def test_the_doctor_reads_torch_and_reduces_inside(lab):
    for host in lab.hosts:
        write(host, "rankdeck/project/inside/sitecustomize.py", "import os\nos.path.exists('/marker') or os._exit(9)")
    more = 'env = { PYTHONPATH = "/home/ops/rankdeck/project/inside" }'
    project(lab, JOB + IMAGE + more, lab.python, TRAIN + "import numpy", n2="nproc = 2")
    shown = lab.rankdeck("doctor", check=True).stdout
    assert {"torch", "numpy"} <= {line.partition(" ")[0] for line in shown.splitlines()}
    assert "ok containers:" in shown and "ok all-reduce: 3 ranks summed a tensor on Gloo" in shown
    assert shown.endswith("No fault found.\n")
    speed = json.loads(lab.rankdeck("net", "--speed", "--json", check=True).stdout)
    assert speed["all_reduce"]["ranks"] == 3


def test_a_container_that_is_not_on_its_hosts_network_is_named(lab):
    alter_podman(lab["n2"], "--network=host", "--network=none")
    project(lab)
    findings = doctor(lab)
    assert faults(findings) == {("docker-bridge-network", "n2"): "error"}
    assert "n2 -> n1" in findings[0]["evidence"] and "does not have that address" in findings[0]["evidence"]
    assert skipped(findings) == ["the trial all-reduce was skipped: The network has an error, so it would only hang."]


@pytest.mark.slow
def test_a_container_that_can_only_call_out_is_named(lab):
    """As behind pasta, which copies the host's address into a network of its own."""
    n2 = lab["n2"]
    script = f"""
        ip netns add apart
        ip link add out type veth peer name in netns apart
        ip address add 10.78.0.1/24 dev out && ip link set out up
        ip -n apart address add 10.78.0.2/24 dev in && ip -n apart link set in up
        ip -n apart address add {n2.address}/32 dev lo && ip -n apart link set lo up
        ip -n apart route add default via 10.78.0.1
        sysctl -w net.ipv4.ip_forward=1
    """
    n2.root("sh", "-ec", script)
    n2.firewall("table ip t { chain c { type nat hook postrouting priority 100; ip saddr 10.78.0.2 masquerade; }; }")
    alter_podman(n2, "--network=host", "--network=ns:/run/netns/apart")
    project(lab)
    result = lab.rankdeck("net", "--json")
    n2.root("sh", "-c", "ip link delete out && ip netns delete apart")
    report = json.loads(result.stdout)
    assert {(link["from"], link["to"]): link["state"] for link in report["links"]} == {
        ("n1", "n2"): "refused",
        ("n2", "n1"): "open",
    }
    assert (result.returncode, faults(report["findings"])) == (1, {("docker-bridge-network", "n2"): "error"})


@pytest.mark.slow
def test_a_firewall_is_not_blamed_on_the_containers(lab):
    shut(lab["n2"], RESET)
    project(lab)
    findings = doctor(lab)
    lab["n2"].firewall("")
    assert faults(findings) == {("ephemeral-ports-blocked", "n2"): "error"}


@pytest.mark.slow
def test_containers_that_cannot_start_are_named_once(lab):
    project(lab, plain_job(), n1='container = "localhost/absent"', n2=IMAGE + 'python = "/opt/none"')
    findings = doctor(lab)
    assert faults(findings) == {("image-missing", "n1"): "warning", ("container-failed", "n2"): "error"}
    assert "/opt/none" in findings[0]["evidence"]
    assert findings[1]["fix"] == "rankdeck exec -- podman pull localhost/absent"
    assert len(skipped(findings)) == 3


@pytest.mark.slow
def test_what_the_image_lacks_is_to_be_added_to_it(lab):
    project(lab, JOB + IMAGE + 'nodes = ["n1"]\nenv = { PATH = "/usr/lib" }', script="import widget")
    findings = doctor(lab)
    assert faults(findings) == {("env-not-activated", "n1"): "error", ("package-missing", "n1"): "error"}
    assert findings[1]["fix"] == f"RUN {NO_TORCH} -m pip install widget    # in the Dockerfile of localhost/trainer"
    speed = json.loads(lab.rankdeck("net", "--speed", "--json", check=True).stdout)
    assert skipped(speed["findings"])[0].startswith("The all-reduce was skipped.: There is no torch in the container")
    assert "podman is missing" not in lab.rankdeck("run").stderr


def test_exec_runs_where_the_ranks_would(lab):
    project(lab, plain_job(more=IMAGE + 'nodes = ["n1"]\nenv = { A = "a b" }\npass_env = ["HF_TOKEN"]'))
    line = 'cat /marker 2>/dev/null; echo "$PWD $A $HF_TOKEN"; exit 3'
    seen = "/home/ops/rankdeck/project a b hf_123\n"
    result = lab.rankdeck("exec", "--container", "--", line, env={"HF_TOKEN": "hf_123"})
    assert result.stdout == f"== n1 (exit 3)\ninside\n{seen}== n2 (exit 3)\n{seen}"
    assert lab.rankdeck("exec", "--job", "train", "--", line, env={"HF_TOKEN": "hf_123"}).stdout == seen
    assert "localhost/trainer" in lab.rankdeck("exec", "--job", "train", "--", "podman images", check=True).stdout


@pytest.mark.parametrize("ending", ["Ctrl-C", "agent", pytest.param("operator", marks=pytest.mark.slow)])
def test_no_container_outlives_its_command(lab, ending):
    n1 = lab["n1"]
    project(lab, plain_job(more=IMAGE + 'nodes = ["n1"]\npass_env = ["HF_TOKEN"]'))
    line = "trap '' TERM PIPE; while :; do echo up; sleep 0.1; done"
    with lab.rankdeck_process(
        "exec", "--container", "--job", "train", "--", line, env={"HF_TOKEN": "hf_123"}
    ) as process:
        read_until(process, "up")
        assert len(containers(n1)) == 1 and "hf_123" not in n1.root("ps", "-eww", "-o", "args").stdout
        if ending == "agent":
            client = n1.root("pgrep", "-f", "^podman run").stdout.strip()
            n1.root("sh", "-c", f"kill -KILL $(ps -o ppid= -p {client})")
        else:
            process.send_signal(signal.SIGINT if ending == "Ctrl-C" else signal.SIGKILL)
        assert "Traceback" not in process.communicate(timeout=60)[0]
    wait_until(lambda: "echo up" not in n1.root("ps", "-eww", "-o", "args").stdout, what="the command to end")


@pytest.mark.slow
def test_a_container_that_is_made_after_ctrl_c_is_removed_too(lab):
    n1 = lab["n1"]
    wait = '[ "$1" = run ] && touch ~/asked && until [ -e ~/go-on ]; do sleep 0.05; done'
    write(n1, "bin/podman", f'#!/bin/sh\n{wait}\n/usr/bin/podman "$@"\ncode=$?; touch ~/"did-$1"; exit $code\n', 0o755)
    project(lab)
    with lab.rankdeck_process("exec", "--container", "--nodes", "n1", "--", "sleep", "600") as process:
        wait_until((n1.home / "asked").exists)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    client = n1.root("pgrep", "-f", "bin/podman run").stdout.split()[0]
    wait_until(lambda: n1.root("ps", "-o", "ppid=", "-p", client).stdout.strip() == "1", what="the agent to end")
    write(n1, "go-on", "")
    wait_until((n1.home / "did-run").exists)
