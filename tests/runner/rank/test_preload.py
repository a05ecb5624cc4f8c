"""The library that tunnelled ranks preload, in real processes."""

import json
import os
import subprocess
import sys

import pytest

from rankdeck.runner.rank import preload

ADDRESS = "127.64.0.1"
LAUNCHER = """
import json, os, socket, sys, psutil
from rankdeck.runner.rank import preload

preload.load()
os.environ.update(json.loads(sys.argv[1]))
preload.pass_on()
with socket.create_server(("127.0.0.1", 0)) as other:
    socket.create_connection(other.getsockname()).close()
with socket.socket() as own, socket.socket() as store, socket.socket(type=socket.SOCK_DGRAM) as datagrams:
    own.bind(("", 0))
    os.environ["MASTER_PORT"] = str(port := own.getsockname()[1])
    bound = [own.getsockname()[0]]
    own.close()
    for each in (store, datagrams):
        each.bind(("", port))
        bound.append(each.getsockname()[0])
interface = [each.address for each in psutil.net_if_addrs().get("rankdeck0", [])]
print(json.dumps([os.environ.get("LD_PRELOAD"), interface, bound]))
"""


def launch(at_start, at_the_go):
    argv = [sys.executable, "-c", LAUNCHER, json.dumps(at_the_go)]
    return subprocess.run(argv, env={**os.environ, **at_start}, capture_output=True, text=True)


def test_it_is_built_for_both_architectures():
    assert preload.is_built("x86_64") and preload.is_built("aarch64")


def test_told_only_at_the_go_it_adds_the_interface_and_moves_only_the_store():
    done = launch({preload.VARIABLE: ""}, {preload.VARIABLE: ADDRESS, "LD_PRELOAD": "libm.so.6"})
    assert json.loads(done.stdout) == [f"libm.so.6:{preload.LIBRARY}", [ADDRESS], ["0.0.0.0", ADDRESS, "0.0.0.0"]]


@pytest.mark.parametrize("at_start", [{}, {preload.VARIABLE: ""}])
def test_a_direct_run_sees_no_change(at_start):
    done = launch({"LD_PRELOAD": "libm.so.6", **at_start}, {})
    assert json.loads(done.stdout) == ["libm.so.6", [], ["0.0.0.0"] * 3]


def test_a_tunnelled_run_never_starts_without_it():
    done = launch({}, {preload.VARIABLE: ADDRESS})
    assert done.returncode == 1 and "could not be preloaded" in done.stderr
