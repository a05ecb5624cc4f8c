"""Runs the trainer's main() as real ranks over Gloo. They fork from a server that has done the slow imports."""

import json
import multiprocessing
import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.lab import wait_until

TINY_CNN = ("--width", 2, "--global-batch-size", 24, "--eval-samples", 32, "--lr", 0.003)

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(
    [
        "rankdeck.runner.train.run",
        "torch._dynamo",
        "torch.utils.tensorboard",
        "transformers.models.llama.modeling_llama",
        "transformers.trainer",
        "peft",
    ]
)


def _rank(folder, log, env, flags, prepare):
    import torch

    from rankdeck.runner.train.__main__ import main

    os.chdir(folder)
    os.environ.update(env)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(1)
    sys.argv = ["train", *flags]
    if prepare:
        prepare(int(env["RANK"]))
    sys.exit(main())


@dataclass
class Ranks:
    processes: list
    logs: list[Path]

    def log(self, rank=0):
        return self.logs[rank].read_text()

    def wait(self, status=0):
        """`status` is what every rank must exit with, unless it is None."""
        try:
            for process in self.processes:
                process.join(200)
            statuses = [process.exitcode for process in self.processes]
        finally:
            for process in self.processes:
                process.kill()
        everything = "".join(path.read_text() for path in self.logs)
        assert None not in statuses, everything
        if status is not None:
            assert set(statuses) == {status}, everything
            assert "Traceback" not in everything
        return self

    def wait_for(self, text):
        wait_until(lambda: text in self.log() or not self.processes[0].is_alive(), timeout=200, what=text)
        assert text in self.log()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(folders, *flags, prepare=None, env=None):
    """One rank in each folder. `prepare(rank)` runs in the rank first, and must be importable."""
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(len(folders)),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        **(env or {}),
    }
    ranks = Ranks([], [folder / f"rank{rank}.log" for rank, folder in enumerate(folders)])
    for rank, (folder, log) in enumerate(zip(folders, ranks.logs, strict=True)):
        folder.mkdir(exist_ok=True)
        log.write_text("")
        arguments = (folder, log, shared | {"RANK": str(rank)}, [*map(str, flags)], prepare)
        ranks.processes.append(forks.Process(target=_rank, args=arguments, daemon=True))
        ranks.processes[-1].start()
    return ranks


def train(folders, *flags, status=0, **options):
    return start(folders, *flags, **options).wait(status)


def metrics(folder):
    return [json.loads(line) for line in (folder / "output/metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [record["loss"] for record in metrics(folder)]


def checkpoints(folder):
    return sorted(path.name for path in (folder / "output/checkpoints").iterdir())
