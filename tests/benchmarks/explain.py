"""Time and memory to explain a large log: `python -m tests.benchmarks.explain [MEGABYTES]`.

The log is made as it is read, so the disk plays no part. Its cause is in the middle.
"""

import io
import random
import resource
import string
import sys
import time

from rankdeck.runner.explain import Explainer, explain_stream

CAUSE = b"\n[rank1]: RuntimeError: CUDA error: invalid device ordinal\nfailed (exitcode: 1) local_rank: 1\n"
BLOCK = 1_000_000


class MadeUpLog:
    def __init__(self, block, count):
        self._blocks = (block(index) + CAUSE * (index == count // 2) for index in range(count))
        self._current = io.BytesIO()

    def read(self, size):
        if data := self._current.read(size):
            return data
        self._current = io.BytesIO(next(self._blocks, b""))
        return self._current.read(size)


def main():
    megabytes = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    line = "[rank0]: step {0} loss {1:.4f} lr 3.0e-04 grad_norm 0.93 tokens/s 5120\n"
    steps = "".join(line.format(step, 1 / step) for step in range(1, 20_000)).encode()[:BLOCK]
    alphabet = bytes(random.choices((string.ascii_lowercase * 3 + " " * 12).encode(), k=253)) + b"\n\n\n"
    kinds = {
        "training steps": lambda _: steps,
        "one line": lambda _: b"x" * BLOCK,
        "no line repeats": lambda _: random.randbytes(BLOCK).translate(alphabet),
    }
    for kind, block in kinds.items():
        explainer = Explainer()
        start = time.process_time()
        explain_stream(explainer, MadeUpLog(block, megabytes))
        assert explainer.findings()[0].id == "more-ranks-than-gpus"
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{kind}: {megabytes} MB in {time.process_time() - start:.1f} CPU s, peak {peak:.0f} MiB", flush=True)


if __name__ == "__main__":
    random.seed(0)
    main()
