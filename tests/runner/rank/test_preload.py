"""The library that ranks preload, in real processes. end_to_end/test_ports.py has it refuse other machines."""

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
    done = launch({}, {preload.VARIABLE: ADDRESS, "LD_PRELOAD": "libm.so.6"})
    assert json.loads(done.stdout) == [f"libm.so.6:{preload.LIBRARY}", [ADDRESS], ["0.0.0.0", ADDRESS, "0.0.0.0"]]


@pytest.mark.parametrize(
    ("admitted", "preloaded", "store"),
    [
        ("127.0.0.1", [preload.LIBRARY], "127.0.0.1"),
        ("10.0.0.1 10.0.0.2", [preload.LIBRARY], "0.0.0.0"),
        ("127.0.0.1 any", [], "0.0.0.0"),
    ],
)
def test_a_direct_run_has_its_store_moved_only_on_one_machine(admitted, preloaded, store):
    done = launch({"LD_PRELOAD": "libm.so.6"}, {preload.ADMIT: admitted})
    assert json.loads(done.stdout) == [":".join(["libm.so.6", *preloaded]), [], ["0.0.0.0", store, "0.0.0.0"]]


def test_a_tunnelled_run_never_starts_without_it():
    program = "from rankdeck.runner.rank import preload; preload.pass_on()"
    env = {**os.environ, preload.VARIABLE: ADDRESS}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "could not be preloaded" in done.stderr
