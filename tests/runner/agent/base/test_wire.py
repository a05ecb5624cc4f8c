"""The agent's messages."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.agent.base import codec, wire
from rankdeck.runner.agent.keeper.consensus import Heartbeat
from rankdeck.runner.agent.model.readings import Gpu, Sample
from rankdeck.runner.agent.model.record import Record

NAMES = [*Sample.__dataclass_fields__, *Gpu.__dataclass_fields__, *Record.__dataclass_fields__, "state", "sequence"]
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=4),
)


@given(st.lists(st.tuples(st.text(), st.binary())))
def test_frames_carry_text_and_bytes_unchanged(items):
    data = wire.pack("item", 7, items)
    frame = wire.unpack(data[: wire.HEADER.size], data[wire.HEADER.size :])
    assert (frame.id, codec.decode(list[tuple[str, bytes]], frame.body, frame.blobs)) == (7, items)


@given(st.integers(0, 60), st.binary(min_size=1, max_size=4))
def test_a_damaged_frame_is_read_or_called_malformed(position, damage):
    data = bytearray(wire.pack("item", 7, ["some text", b"some bytes", {"a": 1}]))
    data[position : position + len(damage)] = damage
    header = bytes(data[: wire.HEADER.size])
    with contextlib.suppress(codec.Malformed):
        assert wire.payload_size(header) <= wire.MAX_FRAME
        assert isinstance(wire.unpack(header, bytes(data[wire.HEADER.size :])).id, int)


@given(st.sampled_from([Sample, Record, Heartbeat]), anything)
def test_any_value_is_decoded_or_called_malformed(kind, value):
    with contextlib.suppress(codec.Malformed):
        decoded = codec.decode(kind, value)
        assert codec.loads(kind, codec.dumps(decoded)) == decoded


@pytest.mark.parametrize(
    "text", [b'{"cpu": NaN}', b'{"cpu": "1"}', b'{"memory_used": true}', b'{"gpus": [{}]}', b"[" * 99999]
)
def test_a_wrong_reading_is_malformed(text):
    with pytest.raises(codec.Malformed):
        codec.loads(Sample, text)


def test_fields_of_another_release_are_ignored_or_defaulted():
    assert codec.loads(Sample, b'{"cpu": 5, "new": 1}') == Sample(cpu=5)
