"""Runs a function as real ranks over Gloo, under the hooks that a job's script gets."""

import json
import os
import sys
from pathlib import Path

from rankdeck.runner.runs.logs import LogLine
from rankdeck.runner.runs.progress import TrainingProgress
from tests.runner.train.ranks import Ranks, forks, free_port


def _rank(folder, env, function, options):
    import torch

    from rankdeck.runner.rank import reports
    from rankdeck.runner.rank.hooks import install, steps

    os.chdir(folder)
    os.environ.update(env)
    rank = int(env["RANK"])
    for descriptor in (1, 2):
        os.dup2(os.open(f"{rank}.log", os.O_WRONLY | os.O_APPEND), descriptor)
    torch.set_num_threads(1)
    events = open(f"{rank}.events", "w", buffering=1)  # noqa: SIM115
    reports.tell = lambda _, name, **fields: print(json.dumps({"event": name, **fields}), file=events)
    if "RANKDECK_EVENTS" in env:
        steps.clock.start(os.devnull)
        install()
    torch.save(function(rank, **options), f"{rank}.result")
    if "RANKDECK_EVENTS" in env:
        from rankdeck.runner.rank.hooks.timing import stopwatch

        stopwatch.finish()
    sys.stdout.flush()
    torch.distributed.barrier()


class Hooked(Ranks):
    @property
    def results(self):
        import torch

        return [torch.load(log.with_suffix(".result"), weights_only=False) for log in self.logs]

    @property
    def progress(self):
        training = TrainingProgress()
        for rank, log in enumerate(self.logs):
            lines = log.with_suffix(".events").read_text().splitlines()
            training.read(LogLine(0, f"n{rank}", 1, rank, text, is_event=True) for text in lines)
        return training


def run(folder: Path, function, world=2, hooks=True, env=None, status=0, **options):
    """`function(rank, **options)` must be importable."""
    folder.mkdir(exist_ok=True)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(world), "LOCAL_RANK": "0"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    shared |= ({"RANKDECK_EVENTS": os.devnull} if hooks else {}) | (env or {})
    ranks = Hooked([], [folder / f"{rank}.log" for rank in range(world)])
    for rank, log in enumerate(ranks.logs):
        log.write_text("")
        ranks.processes.append(
            forks.Process(target=_rank, args=(folder, shared | {"RANK": str(rank)}, function, options))
        )
        ranks.processes[-1].start()
    return ranks.wait(status)
