"""The two ends of a probe, on loopback."""

import contextlib
import socket
import threading

import psutil
import pytest

from rankdeck.runner.agent.base import ports
from rankdeck.runner.agent.network import dial, listener
from rankdeck.runner.agent.network.dial import DialTarget

TOKEN = "0123456789abcdef"


def probe(*targets, patience=30):
    return [probes for probes in dial.dial(list(targets), patience) if probes][-1]


@contextlib.contextmanager
def serving(rendezvous=False, port=None):
    stream = listener.listen(TOKEN, rendezvous, port)
    listening = next(stream)
    thread = threading.Thread(target=list, args=[stream])
    thread.start()
    try:
        yield listening
    finally:
        listener.release(TOKEN)
        thread.join()


@pytest.fixture
def unlistened_port():
    with contextlib.closing(listener.spare_port()) as holding:
        yield next(holding)


def test_the_token_tells_the_node_from_a_stranger(unlistened_port):
    with serving() as listening:
        port = listening.ephemeral[0]
        ours, theirs, shut = probe(
            DialTarget("127.0.0.1", port, TOKEN, large=True),
            DialTarget("127.0.0.1", port, "another token", large=True),
            DialTarget("127.0.0.1", unlistened_port, TOKEN),
        )
    assert (ours.outcome, ours.large, ours.origin) == ("open", True, "127.0.0.1")
    assert (theirs.outcome, theirs.large, shut.outcome) == ("wrong host", None, "refused")


def test_a_node_too_busy_to_accept_is_not_blocked():
    with socket.create_server(("127.0.0.1", 0)) as server:
        (result,) = probe(DialTarget("127.0.0.1", server.getsockname()[1], TOKEN, large=True), patience=0.05)
    assert (result.outcome, result.large) == ("open", None)


def test_a_node_too_busy_to_read_is_no_black_hole():
    with socket.create_server(("127.0.0.1", 0)) as server:
        stream = dial.dial([DialTarget("127.0.0.1", server.getsockname()[1], TOKEN, large=True)], 0.5)
        next(stream)
        with server.accept()[0] as caller:
            caller.send(TOKEN.encode())
            (result,) = list(stream)[-1]
    assert (result.outcome, result.large) == ("open", True)


def test_sockets_are_bounded_however_many_targets_there_are():
    before = psutil.Process().num_fds()
    with socket.create_server(("127.0.0.1", 0), backlog=512) as server:
        targets = [DialTarget("127.0.0.1", server.getsockname()[1], TOKEN)] * 300
        peak = max(psutil.Process().num_fds() for _ in dial.dial(targets, 0.02))
    assert dial.MOST_SOCKETS // 2 < peak - before <= dial.MOST_SOCKETS + 2
    assert psutil.Process().num_fds() <= before


def test_the_rendezvous_port_is_reserved_and_free_again_after_release(unlistened_port):
    with serving(rendezvous=True, port=unlistened_port) as listening:
        assert listening.rendezvous == unlistened_port and ports.reserve(unlistened_port) is None
        assert probe(DialTarget("127.0.0.1", unlistened_port, TOKEN))[0].outcome == "open"
        listener.release(TOKEN)
        ports.reserve(unlistened_port).release()


def test_the_probe_ports_lie_at_both_ends_of_the_nodes_own_range():
    with serving() as listening:
        (high, low), (first, last) = listening.ephemeral, listening.facts.ephemeral
    assert first <= low < first + 64 and last - 64 < high <= last
