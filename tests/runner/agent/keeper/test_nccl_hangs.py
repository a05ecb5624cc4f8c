"""A real keeper finds hangs behind a stand-in for NCCL, whose threads spin and exchange keep-alives."""

import pytest

from .test_keeper import keep, last_record  # noqa: F401

# The default group is Gloo and a second one is NCCL, as in the built-in trainer.
STAND_IN = """
import json, socket, sys, threading, time
from types import SimpleNamespace as Space

class Group:
    def __init__(self, backend): self.backend = backend
    def size(self): return 1
    def _get_sequence_number_for_group(self): return 8

status = {"1": {"last_enqueued_collective": "8", "last_completed_collective": str(COMPLETED)}}
sys.modules["torch"] = Space(_C=Space(_distributed_c10d=Space(
    _dump_nccl_trace_json=lambda includeCollectives: json.dumps({"pg_status": status}))))
sys.modules["torch.distributed"] = Space(
    is_initialized=lambda: True, get_world_size=lambda: 1, get_backend_config=lambda group: group.backend,
    distributed_c10d=Space(_world=Space(pg_map=[Group("cpu:gloo"), Group("cuda:nccl")])))

def spin():
    while True: pass

def exchange():
    server = socket.create_server(("127.0.0.1", 0))
    sender, receiver = socket.create_connection(server.getsockname()), server.accept()[0]
    while True:
        sender.sendall(bytes(BYTES_A_SECOND))
        receiver.recv(BYTES_A_SECOND, socket.MSG_WAITALL)
        time.sleep(1)

for work in (spin, exchange):
    threading.Thread(target=work, daemon=True).start()
time.sleep(SECONDS)
"""


def script(completed, bytes_a_second, seconds):
    return f"COMPLETED, BYTES_A_SECOND, SECONDS = {completed}, {bytes_a_second}, {seconds}\n{STAND_IN}"


def test_a_rank_that_waits_for_an_unfinished_collective_is_a_stall(keep):  # noqa: F811
    record = last_record(keep(script(completed=7, bytes_a_second=64, seconds=600), stall_timeout=5))
    assert (record.outcome, record.incidents[0].kind) == ("failed", "stalled")


@pytest.mark.slow
@pytest.mark.parametrize(("completed", "bytes_a_second"), [(8, 64), (7, 20_000)], ids=["computing", "a slow link"])
def test_quiet_work_is_no_stall(keep, completed, bytes_a_second):  # noqa: F811
    assert last_record(keep(script(completed, bytes_a_second, seconds=14), stall_timeout=5)).outcome == "succeeded"
