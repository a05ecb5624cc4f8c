"""The keeper's port takes only what is signed for its run, and only once."""

import asyncio
import contextlib
import socket
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.agent.keeper.consensus import Heartbeat, PeerState
from rankdeck.runner.agent.mesh.peers import MAX_HEARTBEAT, Peers, Signer
from rankdeck.runner.agent.mesh.transport import Transport


def beat(sequence, node="b", key="key"):
    return Signer(key, [], Heartbeat).sign(Heartbeat(sequence, 0, PeerState(node, outcome="stopped")))


def test_forged_and_reflected_heartbeats_are_ignored():
    messages = [beat(1, key="another run"), beat(2), beat(3, node="a")]
    assert [bool(Signer("key", ["b"], Heartbeat).open(message)) for message in messages] == [False, True, False]


@given(st.integers(0, len(beat(1)) - 1), st.integers(1, 255))
def test_any_changed_byte_breaks_the_signature(position, flip):
    message = bytearray(beat(1))
    message[position] ^= flip
    assert Signer("key", ["b"], Heartbeat).open(bytes(message)) is None


async def test_strangers_are_hung_up_on_and_do_not_crowd_out_a_peer():
    heard = asyncio.Queue()
    listener = socket.create_server(("127.0.0.1", 0))
    peers = Peers(Signer("key", ["b"], Heartbeat), heard.put_nowait, print)
    await peers.listen(listener)

    async def dial(data):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        closing.callback(writer.close)
        writer.write(data)
        return reader

    def framed(message):
        return len(message).to_bytes(4, "big") + message

    with contextlib.ExitStack() as closing:
        too_large = (MAX_HEARTBEAT + 1).to_bytes(4, "big")
        for junk in (b"GET / HTTP/1.0\r\n\r\n", too_large, framed(b"junk"), framed(beat(1, key="guess"))):
            assert await (await dial(junk)).read() == b""
        idlers = [await dial(b"") for _ in range(50)]
        assert await idlers[0].read() == b""
        await dial(framed(beat(5)))
        assert (await heard.get()).sequence == 5
        await dial(b"".join(framed(beat(sequence)) for sequence in (5, 4, 6)))
        assert (await heard.get()).sequence == 6, "replayed and late ones are passed over"
    assert heard.empty()


@pytest.mark.parametrize("delay", range(4))
async def test_peers_that_are_closed_just_as_a_dial_fails_dial_no_more(monkeypatch, delay):
    dialling, before, dials = asyncio.Event(), asyncio.all_tasks(), []

    async def refuse(*address):
        dials.append(address)
        dialling.set()
        assert len(dials) == 1, "dialled again"
        for _ in range(delay):
            await asyncio.sleep(0)
        raise ConnectionRefusedError

    monkeypatch.setattr(asyncio, "open_connection", refuse)
    peers = Peers(Signer("key", ["b"], Heartbeat), print)
    peers.dial([Mock()], Transport("a"))
    (dialler,) = asyncio.all_tasks() - before
    await dialling.wait()
    peers.close()
    await asyncio.wait([dialler])
    assert dialler.cancelled()
