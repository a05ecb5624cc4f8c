import pytest

from rankdeck.runner.agent.base.encoding import decode, encoding_of

TEXT = "Zoë 名前\r\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_marked_file_opens_without_its_mark(encoding):
    assert decode(f"\ufeff{TEXT}".encode(encoding)) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_an_unmarked_file_opens(encoding):
    assert decode(TEXT.encode(encoding)) == TEXT


@pytest.mark.parametrize("start", [b"", b"a", b"\0\0\0\0step 1"])
def test_a_log_that_is_empty_or_starts_with_a_hole_is_utf8(start):
    assert encoding_of(start) == "utf-8"
