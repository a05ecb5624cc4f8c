import contextlib
import errno
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.errors import UsageError
from rankdeck.runner.runs import log_store
from rankdeck.runner.runs.log_selection import Choice, Selection, parse_sources
from rankdeck.runner.runs.log_store import NOT_KEPT, LogStore
from rankdeck.runner.runs.logs import LogLine


@pytest.fixture
def store():
    with contextlib.closing(LogStore()) as made:
        yield made


def line(text, rank=0, transient=False, attempt=1, time=0.0):
    return LogLine(time, f"n{rank}", attempt, rank, text, transient)


def texts(store):
    return [store[index].text for index in range(len(store))]


@given(st.lists(st.text(max_size=3)), st.integers(0, 30), st.booleans())
def test_every_line_reads_back_and_is_found(given_texts, start, backwards):
    with mock.patch.object(log_store, "BLOCK_LINES", 2), contextlib.closing(LogStore()) as store:
        store.add([*map(line, given_texts), line("", transient=True)])
        expected = [*given_texts, ""]
        assert texts(store) == expected
        start %= len(expected)
        order = range(start, -1, -1) if backwards else range(start, len(expected))
        found = [index for index in store.search(lambda text: len(text) < 2, start, backwards) if index is not None]
        assert found == [index for index in order if len(expected[index]) < 2]


def test_a_progress_bar_takes_one_line(store):
    store.add([line("10%", 0, True), line("other", 1), line("50%", 0, True)])
    assert texts(store) == ["other", "50%"]
    store.add([line("100%", 0), line("5%", 0, True), line("again", 0, attempt=2)])
    assert texts(store) == ["other", "100%", "5%", "again"]


def test_memory_does_not_grow_with_the_log(store):
    tracemalloc.start()
    try:
        store.add(line(f"{number} {'x' * 400}") for number in range(25_000))
        assert tracemalloc.get_traced_memory()[0] < 2_000_000
    finally:
        tracemalloc.stop()
    assert store[12_345].text.startswith("12345 ")


def test_a_full_disk_skips_lines_and_says_so(store):
    with mock.patch("os.pwrite", side_effect=OSError(errno.ENOSPC, "full")):
        store.add(line(str(number)) for number in range(1100))
    store.add(line(str(number)) for number in range(1100, 3000))
    assert texts(store) == [NOT_KEPT] * 512 + [str(number) for number in range(512, 3000)]


def test_folding_joins_ranks_but_not_one_ranks_repeats(store):
    store.add(line(f"[rank{rank}]: same", rank) for rank in (0, 0, 1, 2, 1))
    store.add([line("[rank3]: same", 3, time=60)])
    selection = Selection(store, Choice(fold=True))
    while selection.advance():
        pass
    assert [(entry.rank, entry.copies) for entry in selection.store.piece(0)] == [(0, 3), (0, 2), (3, 1)]


@given(st.text("n12, ²x"))
def test_sources_are_nodes_and_ranks_or_a_clear_error(text):
    words = set(text.replace(",", " ").split())
    try:
        nodes, ranks = parse_sources(text, ["n1", "2"])
    except UsageError as error:
        assert error.message.split("`")[1] in words
    else:
        assert nodes | set(map(str, ranks)) == words and 2 not in ranks
