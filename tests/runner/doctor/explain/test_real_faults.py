"""Real torchrun failures on a test host. CAPTURE_LOGS=1 stores their output for the quick tests."""

import os
import re
from pathlib import Path

import pytest

from rankdeck.runner.doctor.explain import Explainer
from tests.lab import wait_until

START = """import datetime, os, signal, socket, time, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
rank, x, layer = int(os.environ["RANK"]), torch.ones(2, 4, requires_grad=True), torch.nn.Linear(4, 4)
"""
JOIN = 'dist.init_process_group("gloo")\n'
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
    "sighup-on-disconnect": (ALONE, "os.kill(os.getppid(), signal.SIGHUP)\ntime.sleep(60)"),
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
    "rank-failed": (PAIR, JOIN + "{0: 'a'}[rank]\ndist.barrier()"),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", FAULTS)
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


@pytest.mark.slow
def test_gloo_offers_loopback_on_debian_hosts(make_lab):
    lab = make_lab(2)
    launchers = []
    for place, host in enumerate(lab.hosts):
        host.write("train.py", START + 'dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=20))')
        meeting = ["--nnodes=2", f"--node-rank={place}", f"--master-addr={lab.hosts[0].address}"]
        launchers.append(host.popen(lab.python, "-m", *ALONE, *meeting, "train.py"))
    try:
        wait_until(lambda: any(launcher.poll() for launcher in launchers), timeout=200, what="a node to fail")
        failed = next(launcher for launcher in launchers if launcher.poll())
        check("hostname-loopback", failed.communicate()[0])
    finally:
        for launcher in launchers:
            launcher.kill()
            launcher.stdout.close()


def check(cause, log):
    if os.environ.get("CAPTURE_LOGS"):
        scrubbed = re.sub(r"/[\w./-]*/(lib/python[\d.]+/|bin/python)", r"/home/ops/venv/\1", log)
        (Path(__file__).parent / "logs/captured" / f"{cause}.log").write_text(scrubbed)
    explainer = Explainer()
    explainer.feed(log)
    assert [finding.id for finding in explainer.findings()][:1] == [cause], log
