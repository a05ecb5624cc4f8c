"""Real torchrun failures on test hosts. CAPTURE_LOGS=1 stores their output for the quick tests."""

import contextlib
import io
import os
import re
import subprocess
from pathlib import Path

import pytest

from rankdeck.runner.explain import Explainer, explain_stream
from tests.lab import wait_until
from tests.runner.network.network_lab import ip

START = """import datetime, os, signal, socket, time, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
rank, x, layer = int(os.environ["RANK"]), torch.ones(2, 4, requires_grad=True), torch.nn.Linear(4, 4)
"""
JOIN = 'dist.init_process_group("gloo")\n'
UNEVEN = """m = DDP(layer)
for step in range(3 + rank):
    m(x).sum().backward()
    print(f"step {step} loss 1.0", flush=True)
"""
ALONE = ["torch.distributed.run", "--nproc-per-node=1"]
PAIR = ["torch.distributed.run", "--nproc-per-node=2"]
FAULTS = {
    "collective-mismatch": (
        PAIR,
        "dist.set_debug_level(dist.DebugLevel.DETAIL)\n" + JOIN + "dist.all_reduce(torch.ones(4 + rank))",
    ),
    "ddp-unused-parameters": (
        ALONE,
        JOIN + "layer.extra = torch.nn.Linear(1, 1)\nm = DDP(layer)\nfor _ in range(2): m(x).sum().backward()",
    ),
    "ddp-reentrant-checkpoint": (
        ALONE,
        JOIN + "from torch.utils.checkpoint import checkpoint\nplain = layer.forward\n"
        "once = lambda x: checkpoint(plain, x, use_reentrant=True)\nlayer.forward = lambda x: once(once(x))\n"
        "m = DDP(layer, find_unused_parameters=True)\nfor _ in range(3): m(x).sum().backward()",
    ),
    "ddp-param-check-failed": (PAIR, JOIN + "DDP(torch.nn.Linear(4, 4, bias=bool(rank)))"),
    "corrupt-checkpoint": (ALONE, "torch.save(x, 'a.pt')\nos.truncate('a.pt', 300)\ntorch.load('a.pt')"),
    "disk-full-checkpoint": (ALONE, "torch.save(torch.ones(1 << 20), '/mnt/a.pt')"),
    "shm-too-small": (ALONE, "torch.ones(1 << 20).share_memory_()"),
    "no-shared-fs-resume": (ALONE, "torch.load('out/last.pt')"),
    "ifname-not-found": (ALONE, "os.environ['GLOO_SOCKET_IFNAME'] = 'nosuch0'\n" + JOIN),
    "cpu-only-torch": (ALONE, "dist.init_process_group('nccl')"),
    "port-in-use": (ALONE, "s = socket.create_server(('', 29600))\ndist.TCPStore('127.0.0.1', 29600, 1, True)"),
    "sighup-on-disconnect": (
        ALONE,
        "assert b'torch.distributed.run' in open(f'/proc/{os.getppid()}/cmdline', 'rb').read()\n"
        "os.kill(os.getppid(), signal.SIGHUP)\ntime.sleep(60)",
    ),
    "fd-limit": (
        ALONE,
        "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))\n"
        "kept = [torch.ones(1).share_memory_() for _ in range(100)]",
    ),
    "host-oom-kill": (ALONE, "os.kill(os.getpid(), signal.SIGKILL)"),
    "node-never-joined": ([*ALONE, "--nnodes=2", "--rdzv-conf=timeout=2"], ""),
    "c10d-host-not-recognised": (
        [*ALONE, "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=ADDRESS", "--rdzv-conf=read_timeout=1"],
        "",
    ),
    "slow-rank-timeout": (
        PAIR,
        JOIN + "time.sleep(60 * rank)\ndist.monitored_barrier(timeout=datetime.timedelta(seconds=1))",
    ),
    "local-rank-argument": (["torch.distributed.launch"], "import argparse\nargparse.ArgumentParser().parse_args()"),
    "bad-arguments": (ALONE, "import argparse\nargparse.ArgumentParser().parse_args(['--epocs'])"),
    "no-launcher": (["train"], JOIN),
    "output-folder-missing": (ALONE, "torch.save(x, 'out/last.pt')"),
    "package-version": (ALONE, "import torch._six"),
    "uneven-inputs": (PAIR, JOIN + UNEVEN),
    "rank-failed": (PAIR, JOIN + "{0: 'a'}[rank]\ndist.barrier()"),
}


QUICK = ("rank-failed", "bad-arguments")
"""One exception among two ranks, and one exit without any."""


@pytest.mark.parametrize(
    "cause", [cause if cause in QUICK else pytest.param(cause, marks=pytest.mark.slow) for cause in FAULTS]
)
def test_a_real_fault_is_named(make_lab, cause):
    lab = make_lab(1)
    [host] = lab.hosts
    launcher, script = FAULTS[cause]
    host.write("train.py", START + script + "\n")
    for folder in ("/mnt", "/dev/shm"):
        host.root("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder)
    argv = [word.replace("ADDRESS", host.address) for word in launcher]
    log, _ = host.popen(lab.python, "-m", *argv, "train.py").communicate(timeout=200)
    check(cause, log)


STATIC = ["--node-rank=PLACE", "--master-addr=MASTER"]
C10D = ["--rdzv-backend=c10d", "--rdzv-endpoint=MASTER:29400"]
ON_ETH0 = "os.environ['GLOO_SOCKET_IFNAME'] = 'eth0'\n"
BRIEF_JOIN = 'dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=15))\n'
BETWEEN_NODES = {
    "hostname-loopback": (STATIC, BRIEF_JOIN),
    "uneven-inputs": (STATIC, ON_ETH0 + JOIN + UNEVEN + "print('done')"),
    "peer-hostname-unresolvable": ([*C10D, "--rdzv-conf=is_host=FIRST"], ON_ETH0 + BRIEF_JOIN),
    "rdzv-id-mismatch": ([*C10D, "--rdzv-id=job-PLACE", "--rdzv-conf=is_host=FIRST,join_timeout=20"], ""),
    "ip-family-mismatch": (STATIC, "os.environ['GLOO_SOCKET_IFNAME'] = 'six0' if rank else 'eth0'\n" + BRIEF_JOIN),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", BETWEEN_NODES)
def test_a_real_fault_between_two_nodes_is_named(make_lab, cause):
    lab = make_lab(2)
    wiring = ["link add six0 type veth peer name six1", "address add fd00::2/64 dev six0 nodad"]
    ip(lab["n2"], *wiring, "link set six0 up", "link set six1 up")
    options, script = BETWEEN_NODES[cause]
    launchers = []
    for place, host in enumerate(lab.hosts):
        host.write("train.py", START + script + "\n")
        values = {"PLACE": str(place), "FIRST": str(1 - place), "MASTER": lab.hosts[0].address}
        meeting = [re.sub("|".join(values), lambda name, values=values: values[name[0]], word) for word in options]
        with (host.home / "log").open("w") as log:
            launchers.append(host.popen(lab.python, "-m", *ALONE, "--nnodes=2", *meeting, "train.py", stdout=log))
    try:
        wait_until(lambda: any(launcher.poll() for launcher in launchers), timeout=200, what="a node to fail")
        # One whose ranks are done waits 300 s for the other.
        with contextlib.suppress(subprocess.TimeoutExpired):
            for launcher in launchers:
                launcher.wait(20)
    finally:
        for launcher in launchers:
            launcher.kill()
    check(cause, *((host.home / "log").read_text() for host in lab.hosts))


def check(cause, *logs):
    explainer = Explainer()
    for log in logs:
        explain_stream(explainer, io.BytesIO(log.encode()))
    if os.environ.get("CAPTURE_LOGS"):
        scrubbed = re.sub(r"/[\w./-]*/(lib/python[\d.]+/|bin/python)", r"/home/ops/venv/\1", "\f".join(logs))
        folder = "captured" if len(logs) == 1 else "captured-pairs"
        (Path(__file__).parent / "logs" / folder / f"{cause}.log").write_text(scrubbed)
    assert [finding.id for finding in explainer.findings()][:1] == [cause], "\n".join(logs)
