import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.errors import UsageError


def test_every_dialect(imported):
    result = imported(
        "# lab\nworker-1 slots=4 max_slots=8\n\n  dev@b.lan:2  # MPICH\nc\nd\nd\n"
        "e slots = 1 port=2222 user=me\nf:2:ifhn=f-ib\nfd00::7 slots=3\ng:2222 slots=1\nh slots=0\nlocalhost\n"
    )
    assert [(node.host, node.nproc) for node in result.nodes] == [
        ("worker-1", 4),
        ("dev@b.lan", 2),
        ("c", None),
        ("d", 2),
        ("me@e:2222", 1),
        ("f", 2),
        ("fd00::7", 3),
        ("g:2222", 1),
        (None, None),
    ]
    assert result.nodes[-1].local
    assert all(word in result.notes for word in ("max_slots", "ifhn", "Dropped h"))


@pytest.mark.parametrize("line", ["a slots=two", "a slots=-1", "a:2222", "a 4", "slots=4", "-oProxyCommand slots=1"])
def test_a_bad_line_is_named(imported, line):
    with pytest.raises(UsageError, match="line 2"):
        imported(f"ok slots=1\n{line}\n")


def test_known_machines_are_not_added_again(imported):
    existing = '[nodes.one]\nhost = "me@a"\n[jobs.x]\ncommand = "x.py"\n'
    result = imported("b slots=2\na slots=4\n", existing, command="mpi.py", launcher="mpirun")
    assert [node.name for node in result.nodes] == ["one", "b"]
    assert (result.job.name, result.job.nodes, result.job.launcher) == ("mpi", ("b", "one"), "mpirun")
    assert "left without nproc = 4" in result.notes
    assert imported("a\n", existing).text == existing


@given(
    st.dictionaries(st.from_regex(r"node[a-z0-9]{1,8}(\.lan)?", fullmatch=True), st.integers(1, 16), min_size=1),
    st.sampled_from(["{} slots={}", "{}:{}", "\t{}\tslots={}  # gpu box"]),
)
def test_hosts_and_slots_arrive_in_order(imported, slots, form):
    result = imported("\n".join(form.format(*entry) for entry in slots.items()))
    assert [(node.host, node.nproc) for node in result.nodes] == list(slots.items())


@given(st.lists(st.sampled_from([*"a1:=@[]# \n.-é\0", "slots", "port", "user", "::1"])).map("".join))
def test_any_text_is_read_or_refused(imported, text):
    with contextlib.suppress(UsageError):
        assert imported(text).nodes
