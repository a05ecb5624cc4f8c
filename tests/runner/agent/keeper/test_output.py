"""From what ranks print to the stored log and back."""

import errno
import itertools
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.agent.keeper import output
from rankdeck.runner.agent.keeper.output import LineSplitter, LogWriter
from rankdeck.runner.agent.model.logfile import FINISHED, MAX_LINE, TRANSIENT
from rankdeck.runner.runs.logs import parse_lines
from rankdeck.runner.text import printable

printed = st.lists(st.sampled_from([b"\n", b"\r", b"\r\n", b"a", b"bc", b"\xff", b"\x1b[1m", b" ", b"|"])).map(b"".join)


def split(*chunks):
    splitter = LineSplitter()
    return [line for chunk in chunks for line in splitter.feed(chunk)] + splitter.close()


@given(printed, st.lists(st.integers(0, 40), max_size=5))
def test_how_the_bytes_arrive_changes_nothing_and_none_is_lost(data, cuts):
    edges = [0, *sorted(cuts), None]
    lines = split(*(data[begin:end] for begin, end in itertools.pairwise(edges)))
    assert lines == split(data)
    assert b"".join(text for _, text in lines) == data.replace(b"\r", b"").replace(b"\n", b"")


def test_a_progress_bar_shows_before_its_line_ends_and_only_once():
    splitter = LineSplitter()
    assert splitter.feed(b"\r10%") + splitter.unfinished() + splitter.unfinished() == [(TRANSIENT, b"10%")]
    assert splitter.feed(b"\r20%\r") == []
    assert splitter.feed(b"\n") == [(FINISHED, b"20%")]


def test_a_line_that_grows_slowly_is_not_stored_again_for_every_byte():
    splitter = LineSplitter()
    stored = [text for _ in range(15000) for _, text in splitter.feed(b".") + splitter.unfinished()]
    assert sum(map(len, stored)) < 10 * 15000 and len(stored[-1]) > 10000


def test_an_endless_line_is_stored_in_pieces_that_are_each_valid_text():
    text = "aé€" * MAX_LINE
    pieces = [piece for _, piece in split(text.encode())]
    assert max(map(len, pieces)) <= MAX_LINE
    assert "".join(piece.decode() for piece in pieces) == text


def test_past_the_limit_the_log_says_that_lines_are_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "MAX_LOG", 100)
    told = []
    log = LogWriter(tmp_path / "log", lambda: 1.0, told.append)
    for number in range(50):
        log.add(3, [(FINISHED, b"line %d" % number)])
    lines = parse_lines((tmp_path / "log").read_bytes(), "n")
    assert (lines[0].rank, lines[0].text) == (3, "line 0")
    assert "lines are missing" in lines[-1].text and len(lines) < 10 and len(told) == 1


@given(st.lists(st.sampled_from([b"1.5 1 0 |", b"nan 1 - ~", b"\n", b" ", b"9"]) | st.binary(max_size=8)).map(b"".join))
def test_whatever_a_log_holds_its_lines_are_safe_to_show(data):
    for line in parse_lines(data, "n"):
        assert line.time >= 0
        assert not any(character < " " and character != "\t" for character in line.text)


@given(st.lists(st.sampled_from(["\x1b", "[", "]", "2J", "\x07", "\x9b", "\\", "P", "\u202e", "\udc80"]) | st.text()))
def test_no_text_can_drive_the_terminal(parts):
    shown = printable("".join(parts))
    assert not set(shown) & set("\x1b\x07\x9b\r\x08\u202e")
    assert shown.encode().decode() == shown


def test_on_a_full_disk_a_bounded_backlog_waits_and_the_gap_is_marked(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "MAX_BACKLOG", 100)
    told = []
    log = LogWriter(tmp_path / "log", lambda: 1.0, told.append)
    with mock.patch("os.write", side_effect=OSError(errno.ENOSPC, "No space left")):
        for number in range(50):
            log.add(0, [(FINISHED, b"line %d" % number)])
    log.flush()
    log.add(0, [(FINISHED, b"after")])
    *kept, gap, resumed, last = (line.text for line in parse_lines((tmp_path / "log").read_bytes(), "n"))
    assert kept == [f"line {number}" for number in range(6)] and last == "after"
    assert "No space left" in gap and "44 lines are missing" in resumed and len(told) == 1
