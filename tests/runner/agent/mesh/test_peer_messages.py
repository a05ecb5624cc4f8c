"""The messages of shared paths, the queue and the tunnel, whole and damaged."""

import asyncio
import contextlib
import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankdeck.runner.agent.base import codec
from rankdeck.runner.agent.mesh.channel import Channel
from rankdeck.runner.agent.queue.model import Fate, Ledger, QueueRequest, QueueState, Vote
from rankdeck.runner.agent.shared.model import Answer, Call, Change, File, Look, Save, Version
from rankdeck.runner.agent.tunnel import router, streams
from rankdeck.runner.agent.tunnel.lanes import Greeting

FILES = {"out/last.pt": File(5, 7, writer="a")}
FATES = {"r": Fate(("a",), "failed", "ValueError")}
SAMPLES = [
    Call("adopt", 1, ("a", "b"), "opening", FILES, Save(Version(1, 2, "id"), files=FILES), ("a",)),
    Answer(look=Look(Version(), "a", {"out/last.pt": Change(File(5, 7), True, ("part",))})),
    QueueState("a", 3, ("b",), {"r": "clear"}, {"r": 2}, {"r": 9000}, Ledger(FATES, {"r": Vote("a", 2)}, {"r": 0.5})),
    QueueRequest("end", "project", runs=("r",), fates=FATES, orders={"r": 0.5}),
    Greeting("token", "a", 0, "control"),
    router.Request("a", ("b", "c"), 9000, 1),
    router.Answer("down", ("a", "b")),
]
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


def with_one_part_changed(value, draw):
    if isinstance(value, dict | list) and value and draw(st.integers(0, 9)):
        key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value[key] = with_one_part_changed(value[key], draw)
        return value
    return draw(anything)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: type(sample).__name__)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_a_message_with_any_part_changed_is_read_or_called_malformed(sample, data):
    kind, whole = type(sample), codec.dumps(sample)
    assert codec.loads(kind, whole) == sample
    try:
        read = codec.loads(kind, json.dumps(with_one_part_changed(json.loads(whole), data.draw)).encode())
    except codec.Malformed:
        return
    assert codec.loads(kind, codec.dumps(read)) == read


@given(st.binary(max_size=40))
def test_a_relay_hangs_up_on_any_bytes_that_are_no_greeting(body):
    for sent in (body, len(body).to_bytes(2, "big") + body):
        near, far = socket.socketpair()
        with near, far, pytest.raises(ConnectionError):
            near.sendall(sent)
            near.shutdown(socket.SHUT_WR)
            streams.receive(far, Greeting)


@given(st.binary(max_size=20), st.integers(0), st.integers(1, 255))
def test_a_channel_refuses_a_message_with_any_byte_changed(message, position, flip):
    async def exchange():
        ends = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
        with contextlib.closing(Channel(*ends[0])) as near, contextlib.closing(Channel(*ends[1])) as far:
            await asyncio.gather(near.greet("key", True), far.greet("key", False))
            await near.send(message)
            frame = bytearray(await ends[1][0].read(1000))
            frame[position % len(frame)] ^= flip
            ends[0][1].write(frame)
            ends[0][1].write_eof()
            await far.receive()

    with pytest.raises(ConnectionError):
        asyncio.run(exchange())
