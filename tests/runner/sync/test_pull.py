"""Pull from a real agent, and from a mock that lies."""

import hashlib
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.agent.sync import outputs
from rankdeck.runner.agent.sync.batches import Batch
from rankdeck.runner.agent.sync.outputs import Found
from rankdeck.runner.errors import RankdeckError, UsageError
from rankdeck.runner.reporting import Progress
from rankdeck.runner.sync.fetch import Fetch, stays_inside
from rankdeck.runner.sync.transfer import Meter

BIG = random.Random(3).randbytes(24 << 20)


async def test_by_default_all_that_sync_did_not_write_comes_back_and_is_never_sent(site):
    site.project.write({"train.py": "1", "notes": "2", "touched": "3"})
    await site.sync()
    wanted = {"out/model.pt": "w", "out/twin.pt": "w", "empty": "", os.fsdecode(b"\xff \n"): "odd", "notes": "9"}
    junk = ["env/pyvenv.cfg", "env/lib", "__pycache__/a.pyc", ".git/HEAD", ".cache/x", "out/.partial-1/x"]
    site.node.write(wanted | dict.fromkeys(junk, "") | {"touched": "3"})
    (site.node / "out/latest").symlink_to("model.pt")
    (site.node / "out/model.pt").chmod(0o750)
    os.utime(site.node / "out/model.pt", (1e9, 1e9))
    assert (await site.pull()).missed == {}
    assert site.pulled.read() == wanted | {"out/latest": "->model.pt"}
    status = (site.pulled / "out/model.pt").stat()
    assert (status.st_mode & 0o777, status.st_mtime) == (0o750, 1e9)
    again = await site.pull()
    assert (again.written, again.size) == (0, 0)
    await site.sync()
    assert not (site.node / "pulled").exists()


async def test_paths_patterns_and_named_links(site):
    site.project.write({"train.py": "1"})
    await site.sync()
    site.node.write({"step-1/a": "1", "step-2/a": "2", "other": "3"})
    site.outside.write({"final.pt": "4"})
    (site.node / "big-disk").symlink_to(site.outside.path)
    result = await site.pull("./train.py", "step-*", "big-disk/", "nothing")
    assert site.pulled.read() == {"train.py": "1", "step-1/a": "1", "step-2/a": "2", "big-disk/final.pt": "4"}
    assert result.absent == ["nothing"]
    assert (await site.pull()).links == {"big-disk": str(site.outside.path)}


async def test_no_local_file_is_lost(site):
    site.node.write({"edited": "1", "updated": "1", "rotated": "1"})
    await site.pull()
    site.pulled.write({"edited": "mine", "foreign": "mine", "equal": "2"})
    site.node.write({"edited": "2", "updated": "2", "foreign": "2", "equal": "2"})
    (site.node / "rotated").unlink()
    assert (await site.pull()).missed.keys() == {"edited", "foreign"}
    assert site.pulled.read() == {"edited": "mine", "foreign": "mine", "updated": "2", "equal": "2", "rotated": "1"}
    result = await site.pull(overwrite=True)
    assert site.pulled.read() == site.node.read() | {"rotated": "1"}
    assert type(site.pulled)(site.pulled / result.backup).read() == {"edited": "mine", "foreign": "mine"}


async def test_an_interrupted_pull_leaves_no_half_file_and_carries_on(site):
    def interrupt(news):
        if isinstance(news, Progress) and news.text.startswith("Fetching"):
            raise RankdeckError("interrupted")

    site.node.write({"big": BIG})
    assert (await site.pull(report=interrupt)).message == "interrupted"
    assert site.pulled.read() == {}
    assert 0 < (await site.pull()).size < len(BIG)
    assert (site.pulled / "big").read_bytes() == BIG


async def test_a_log_may_grow_but_a_rewritten_file_is_left_out(site):
    def train_on(news):
        if isinstance(news, Progress) and news.text.startswith("Fetching"):
            with (site.node / "log").open("a") as log:
                log.write("more\n")
            site.node.write({"state": "2"})

    site.node.write({"big": BIG, "log": "line\n", "state": "1"})
    assert (await site.pull(report=train_on)).missed.keys() == {"state"}
    assert sorted(os.listdir(site.pulled.path)) == [".rankdeck", ".rankdeck-output", "big", "log"]
    assert (site.pulled / "log").read_text() == "line\n"


@pytest.mark.parametrize(("name", "mode"), [("last.pt", "wb"), ("weights", "wb"), ("weights", "r+b")])
async def test_a_file_that_is_being_rewritten_never_replaces_a_whole_copy(site, name, mode):
    site.node.write({name: BIG[:100_000]})
    os.utime(site.node / name, (1e9, 1e9))
    await site.pull()
    with (site.node / name).open(mode, buffering=0) as saving:
        saving.write(b"new" * 1000)
        assert (await site.pull(overwrite=True)).missed == {name: "the node is still writing it; pull again"}
        assert (site.pulled / name).read_bytes() == BIG[:100_000]
        saving.write(BIG[:100_000])
    assert (await site.pull()).missed == {}
    assert site.pulled.read() == site.node.read()


async def test_a_save_that_a_crash_cut_short_costs_no_whole_copy(site):
    whole = {"last.pt": b"PK\x03\x04" + bytes(5000) + b"PK\x05\x06", "state.pkl": BIG[: 2 << 20]}
    site.node.write(whole)
    await site.pull()
    site.node.write({name: data[:1000] for name, data in whole.items()})
    result = await site.pull()
    assert "cut short" in result.missed["last.pt"]
    assert (site.pulled / "last.pt").read_bytes() == whole["last.pt"]
    assert (site.pulled / result.backup / "state.pkl").read_bytes() == whole["state.pkl"]


async def test_an_open_log_comes_as_far_as_it_was_written(site):
    site.node.path.mkdir()
    with (site.node / "progress.txt").open("wb", buffering=0) as log:
        for text in ("1", "11"):
            log.write(b"1")
            assert (await site.pull()).missed == {}
            assert site.pulled.read() == {"progress.txt": text}


async def test_bad_paths_and_destinations_are_refused(site):
    for path in ("..", "/etc", "a/../../b", "", "~", "~/../x", ".git/config"):
        with pytest.raises(UsageError):
            await site.pull(path)
    site.project.write({"a/model.py": "", "file": ""})
    with pytest.raises(UsageError, match="project's code"):
        await site.pull(to=site.project.path)
    site.node.write({"x": ""})
    assert "Cannot write" in (await site.pull(to=site.project / "file")).message


class Liar:
    """Stands in for an agent. Every file that it lists holds `evil`."""

    node = "liar"

    def __init__(self, *found, checksum=None, pieces=None):
        self._found, self._pieces = list(found), pieces
        self._checksum = checksum or hashlib.sha256(b"evil").hexdigest()

    async def stream(self, function, workdir, argument, *rest):
        if function is outputs.find:
            yield self._found
        elif function is outputs.contents:
            yield dict.fromkeys(argument, self._checksum)
        else:
            for number, *_ in argument:
                yield Batch(self._pieces or [(number, 4)], b"evil")


def evil(path):
    return Found(path, 0o4777, 4)


async def fetch(site, liar):
    return await Fetch(liar, "~", site.pulled.path, True, Meter(site.reports.append, "")).perform(())


@pytest.mark.parametrize(
    "path",
    [
        *("../x", "a/../../x", "{outside}/x", "", ".", "a//b", "a\0b", "\ud800", "a/" * 300 + "b"),
        *(".rankdeck/manifest.json", ".git/config", "a/.GIT/config", "cluster.toml"),
    ],
    ids=lambda path: ascii(path[:20]),
)
async def test_a_hostile_name_is_refused(unconnected, path):
    site = unconnected
    with pytest.raises(RankdeckError, match="impossible file"):
        await fetch(site, Liar(evil(path.format(outside=site.outside.path))))
    assert site.project.read() == site.outside.read() == {}


@pytest.mark.parametrize("target", ["{outside}", "../../../outside", "here/../../../outside", "real"])
async def test_nothing_is_written_through_a_link(unconnected, target):
    site = unconnected
    links = [Found("here", link="."), Found("link", link=target.format(outside=site.outside.path))]
    await fetch(site, Liar(*links, evil("real/y")))
    assert (site.pulled / "link").is_symlink() == (target == "real")
    await fetch(site, Liar(*links, evil("link/x")))
    assert site.outside.read() == {}
    assert site.pulled.read() == {"here": "->.", "link/x": "evil", "real/y": "evil"}
    assert (site.pulled / "link/x").stat().st_mode & 0o7777 == 0o755


@pytest.mark.parametrize("lie", [{"checksum": "../../x"}, {"pieces": [(0, 5)]}, {"pieces": [(7, 4)]}])
async def test_other_lies_are_refused(unconnected, lie):
    with pytest.raises(RankdeckError, match="liar sent"):
        await fetch(unconnected, Liar(evil("x"), **lie))
    assert unconnected.pulled.read() == {}


@given(st.integers(0, 3), st.lists(st.sampled_from(["..", ".", "", "a"]), max_size=6).map("/".join))
def test_a_link_that_is_let_through_stays_inside(depth, target):
    folder = "d/" * depth
    if stays_inside(f"{folder}link", target):
        assert f"{os.path.normpath(os.path.join('/top', folder, target))}/".startswith("/top/")
