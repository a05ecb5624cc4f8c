"""Runs on a test host: imports the modules in its arguments, then forks a rank for each order on its input.

A benchmark of many short runs would otherwise spend most of its time on imports.
"""

import importlib
import json
import os
import runpy
import signal
import sys

READY = "the imports are done"
ENDED = "the rank ended with"


def become(order):
    os.environ.update(order["env"])
    if compress := order["env"].get("RANKDECK_COMPRESS"):
        importlib.import_module("rankdeck.runner.rank.hooks.compress").Compression(compress).install()
    if order["argv"][0] == "-m":
        sys.argv = order["argv"][1:]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        sys.argv = order["argv"]
        runpy.run_path(sys.argv[0], run_name="__main__")


def main():
    for module in sys.argv[1:]:
        importlib.import_module(module)
    print(READY, flush=True)
    for line in sys.stdin:
        rank = os.fork()
        if not rank:
            return become(json.loads(line))
        signal.signal(signal.SIGTERM, lambda *_, rank=rank: os.kill(rank, signal.SIGTERM))
        print(f"\n{ENDED} {os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1])}", flush=True)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return None


if __name__ == "__main__":
    main()
