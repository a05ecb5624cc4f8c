"""One node's ranks of a trial all-reduce. Arguments: BACKEND TIMEOUT [BYTES...]

It starts LOCAL_WORLD_SIZE ranks, numbered from RANK, so that they share a container as a job's do. They report on
lines that start with MARKER, and import torch only when run.
"""

import json
import os
import signal
import statistics
import sys
import time
import traceback
from datetime import timedelta
from typing import NoReturn

from .. import preload

MARKER = "rankdeck-all-reduce "
_SECONDS_A_SIZE = 1.0
_MOST_ROUNDS = 20
_LONGEST_ROUND = 4.0


def _say(**news: object) -> None:
    line = json.dumps({"rank": int(os.environ["RANK"]), **news})
    os.write(1, f"\n{MARKER}{line}\n".encode())


def _trial(backend: str, timeout: timedelta, sizes: list[int]) -> None:
    import torch
    import torch.distributed as dist

    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu")
    if backend == "nccl":
        if not dist.is_nccl_available():
            raise RuntimeError("Distributed package doesn't have NCCL built in")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    _say(stage="the rendezvous")
    master, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(master, port, world, rank == 0, timeout)  # type: ignore[attr-defined]
    _say(stage="connecting to the other ranks")
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timeout)

    def slowest(seconds: float) -> float:
        """The same on all ranks, so that they decide alike. It also lines them up for the next round."""
        value = torch.tensor([seconds], device=device)
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return float(value.item())

    def timed_round(values: torch.Tensor) -> float:
        values.fill_(rank + 1)
        slowest(0)
        started = time.perf_counter()
        dist.all_reduce(values)
        if backend == "nccl":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        if not values.min().item() == values.max().item() == world * (world + 1) // 2:
            raise RuntimeError("The all-reduce returned a wrong sum")
        return slowest(seconds)

    _say(stage="the all-reduce")
    seconds_a_byte = 0.0
    for size in sizes:
        if size * seconds_a_byte > _LONGEST_ROUND:
            break
        values = torch.empty(max(1, size // 4), dtype=torch.float32, device=device)
        # The first round opens TCP's window and allocates buffers.
        rounds = min(_MOST_ROUNDS, int(_SECONDS_A_SIZE / timed_round(values)) + 1)
        seconds = statistics.median(timed_round(values) for _ in range(rounds))
        _say(size=size, seconds=seconds)
        # Latency outweighs bandwidth in a small message, which therefore foretells nothing.
        seconds_a_byte = seconds / size if size >= 1 << 20 else 0.0
    slowest(0)
    dist.destroy_process_group()


def _be_a_rank() -> NoReturn:
    backend, timeout, *sizes = sys.argv[1:]
    try:
        _trial(backend, timedelta(seconds=float(timeout)), sorted(map(int, sizes)))
    except Exception as error:
        traceback.print_exc()
        _say(error=f"{type(error).__name__}: {error}"[:2000])
        os._exit(1)
    # Tearing torch down takes longer than the trial.
    os._exit(0)


def main() -> None:
    preload.load()
    preload.pass_on()
    first, ranks = int(os.environ["RANK"]), {}
    for local in range(int(os.environ["LOCAL_WORLD_SIZE"])):
        if not (pid := os.fork()):
            os.environ.update(RANK=str(first + local), LOCAL_RANK=str(local))
            _be_a_rank()
        ranks[pid] = first + local
    while ranks:
        pid, status = os.wait()
        rank = ranks.pop(pid, None)
        if status and rank is not None:
            _say(rank=rank, status=os.waitstatus_to_exitcode(status))
            for other in ranks:
                os.kill(other, signal.SIGKILL)
            sys.exit(1)


if __name__ == "__main__":
    main()
