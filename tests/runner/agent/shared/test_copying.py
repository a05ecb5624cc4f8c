"""The leader and members on real folders, with a script that can be stopped between any two of its writes."""

import asyncio
import contextlib
import io
import json
import os
import random
import re
import shutil
import socket
import threading
import zipfile
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankdeck.runner.agent.mesh.channel import Channel
from rankdeck.runner.agent.shared import leader, member, store
from rankdeck.runner.agent.shared.leader import Leader
from rankdeck.runner.agent.shared.model import CopyFailed
from rankdeck.runner.agent.shared.workdir import Workdir
from tests.lab import wait_until

ROOTS = ("out", "snapshot.pt")


def archive(step):
    """A file with torch.save's frame."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr(zipfile.ZipInfo("data"), f"step={step:04}")
    return buffer.getvalue()


class Node:
    def __init__(self, world, name, path):
        self.name, self.path, self.open, self.kept = name, path, set(), []
        path.mkdir(exist_ok=True)
        self.store = store.Store(path, world.roots, name, "run")
        self.workdir = Workdir(path, world.roots, name, self.store, lambda: self.open)
        self.member = member.Member(name, self.store, self.workdir, world.dial, lambda _, kept: self.kept.extend(kept))
        self.store.arrive()

    def blobs(self):
        return [path.read_bytes() for path in self.path.glob(".rankdeck/shared/*/blobs/*") if not path.suffix]

    def contents(self):
        paths = (path for path in self.path.rglob("*") if path.is_file() and ".rankdeck" not in path.parts)
        return {str(path.relative_to(self.path)): path.read_bytes() for path in paths}


class World:
    """Time passes only when the test says so, and each node's files carry a date that is wrong in its own way."""

    def __init__(self, folder, patch, count=3, roots=ROOTS, same_disk=()):
        self.now, self.attempt, self.roots, self.tasks = 1000.0, 0, roots, []
        patch.setattr(member, "uptime", lambda: self.now)
        patch.setattr(os, "fsync", lambda _: None)
        patch.setattr(leader, "LARGE", len(archive(0)))
        names = [f"n{number}" for number in range(1, count + 1)]
        self.nodes = {name: Node(self, name, folder / ("n1" if name in same_disk else name)) for name in names}
        self.members = tuple(names)

    def __getitem__(self, name):
        return self.nodes[name]

    async def dial(self, name):
        if name not in self.members:
            raise ConnectionError("it is off")
        near, far = [Channel(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()]

        async def serve():
            with contextlib.closing(far), contextlib.suppress(OSError):
                await far.greet("key", dialled=False)
                await self[name].member.serve(far)

        self.tasks.append(asyncio.create_task(serve()))
        await near.greet("key", dialled=True)
        return near

    async def begin(self, *members, stage="opening"):
        self.attempt, self.members = self.attempt + 1, members or tuple(self.nodes)
        self.leader = Leader(
            lambda n, call: self[n].member.answer(call), self.attempt, self.members, 1, lambda: self.now
        )
        await self.leader.align(stage)
        first, *others = (self[name].contents() for name in self.members)
        assert all(other == first for other in others)
        return first

    async def wait(self, seconds):
        for _ in range(3):
            await self.leader.copy_finished_save()
            self.now += seconds / 2

    def crash(self, rebooted=None):
        for node in self.nodes.values():
            node.member.end_attempt(self.attempt)
            node.open.clear()
        if rebooted:
            for marker in self[rebooted].path.glob(f".rankdeck/shared/*/training.{rebooted}"):
                marker.write_text(json.dumps([json.loads(marker.read_text())[0], "an earlier boot"]))
            self.nodes[rebooted] = Node(self, rebooted, self[rebooted].path)

    def writing(self, name, path, content):
        """Pauses once the file is empty, half written and closed."""
        node, target = self[name], self[name].path / path
        target.parent.mkdir(parents=True, exist_ok=True)
        node.open.add(str(target))
        for size in (0, len(content) // 2, len(content)):
            target.write_bytes(content[:size])
            self.now += 0.001
            os.utime(target, (date := self.now + 1e6 * (5 - int(name[1])), date))
            if size == len(content):
                node.open.discard(str(target))
            yield

    def write(self, name, path, content):
        for _ in self.writing(name, path, content):
            pass


def in_place(world, step):
    yield from world.writing(world.members[0], "snapshot.pt", archive(step))


def unknown_format(world, step):
    yield from world.writing(world.members[0], "out/state", b"step=%04d" % step)


def pair_in_place(world, step):
    for name in ("model", "optimizer"):
        yield from world.writing(world.members[0], f"out/{name}.pt", archive(step))


def write_then_rename(world, step):
    yield from world.writing(world.members[0], "out/last.ckpt.tmp", archive(step))
    (folder := world[world.members[0]].path / "out").joinpath("last.ckpt.tmp").replace(folder / "last.ckpt")
    yield


def delete_then_write(world, step):
    for old in (world[world.members[0]].path / "out").glob("*.pt"):
        old.unlink()
    yield
    yield from world.writing(world.members[0], f"out/epoch_{step}.pt", archive(step))


def hugging_face(world, step):
    first, folder = world.members[0], f"out/checkpoint-{step}"
    yield from world.writing(first, f"{folder}/config.json", b"{}")
    for name in ("pytorch_model.bin", "training_args.bin", "optimizer.pt"):
        yield from world.writing(first, f"{folder}/{name}", archive(step))
    for rank, node in enumerate(world.members):
        yield from world.writing(node, f"{folder}/rng_state_{rank}.pth", archive(step))
    yield from world.writing(first, f"{folder}/trainer_state.json", b'"step=%04d"' % step)
    for old in sorted(world[first].path.glob("out/checkpoint-*"), key=lambda path: int(path.name[11:]))[:-2]:
        shutil.rmtree(old)
        yield


def distributed(world, step, folder=None):
    folder, parts = folder or f"out/step_{step}", [f"__{rank}_0.distcp" for rank in range(len(world.members))]
    for node, part in zip(reversed(world.members), reversed(parts), strict=True):
        yield from world.writing(node, f"{folder}/{part}", archive(step))
    yield from world.writing(world.members[0], f"{folder}/.metadata", f"step={step:04} {' '.join(parts)}.".encode())


def distributed_in_place(world, step):
    yield from distributed(world, step, "out")


STYLES = {
    in_place: ["snapshot.pt"],
    unknown_format: ["out/state"],
    pair_in_place: ["out/model.pt", "out/optimizer.pt"],
    write_then_rename: ["out/last.ckpt"],
    delete_then_write: ["out/epoch_{}.pt"],
    hugging_face: [
        f"out/checkpoint-{{}}/{name}" for name in ("pytorch_model.bin", "optimizer.pt", "trainer_state.json")
    ],
    distributed: ["out/step_{}/.metadata"],
    distributed_in_place: ["out/.metadata"],
}


def resumed_step(style, contents):
    """The step that a script would resume from. It takes the newest checkpoint, which must be whole."""
    numbered = [int(number) for path in contents for number in re.findall(r"^out/[a-z]+[_-](\d+)", path)]
    paths = [path.format(max(numbered, default=0)) for path in STYLES[style]]
    if paths[0].endswith(".metadata"):
        parts = contents[paths[0]].decode().rstrip(".").split()[1:]
        paths += [f"{os.path.dirname(paths[0])}/{part}" for part in parts]
    (step,) = {int(contents[path].partition(b"step=")[2][:4]) for path in paths}
    assert all(contents[path] == archive(step) for path in paths if contents[path].startswith(b"PK"))
    return step


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=settings().max_examples // 15)
@given(seed=st.integers(0, 1 << 32))
def test_wherever_a_save_is_cut_short_all_resume_from_a_whole_one_and_lose_no_copied_one(tmp_path_factory, style, seed):
    async def scenario(world, chance):
        await world.begin()
        for _ in style(world, safe := 1):
            pass
        await world.wait(4)
        step = 1
        for _ in range(4):
            for _ in range(chance.randint(0, 2)):
                for _ in style(world, step := step + 1):
                    await (world.wait(chance.choice([0.1, 3])) if chance.random() < 0.3 else asyncio.sleep(0))
                await world.wait(70)
                safe = step
                assert {resumed_step(style, world[name].contents()) for name in world.members} == {step}
            for _ in zip(range(chance.randint(0, 25)), style(world, step := step + 1), strict=False):
                await (world.wait(chance.choice([0.1, 3])) if chance.random() < 0.3 else asyncio.sleep(0))
            lost = chance.choice([None, *world.members])
            world.crash(rebooted=lost)
            contents = await world.begin(*(name for name in world.nodes if name != lost or chance.random() < 0.3))
            resumed = resumed_step(style, contents)
            assert safe <= resumed <= step
            safe = resumed
            world.now += 40

    with pytest.MonkeyPatch.context() as patch:
        asyncio.run(scenario(World(tmp_path_factory.mktemp("world"), patch), random.Random(seed)))


@pytest.fixture
def world(tmp_path, monkeypatch):
    return World(tmp_path, monkeypatch)


async def save(world, style, step, pause=4):
    for _ in style(world, step):
        pass
    await world.wait(pause)


@pytest.mark.parametrize("style", STYLES)
async def test_a_save_that_was_finished_just_before_a_crash_is_kept(world, style):
    await world.begin()
    await save(world, style, 1)
    for _ in style(world, 2):
        pass
    world.crash()
    assert resumed_step(style, await world.begin()) == 2


@pytest.mark.parametrize("style", STYLES)
async def test_a_script_that_saves_without_a_pause_is_followed(world, style):
    await world.begin()
    for step in range(1, 30):
        await save(world, style, step, pause=0.2)
    world.crash()
    assert resumed_step(style, await world.begin("n2", "n3")) > 25


@pytest.mark.parametrize("peer_has_it", [True, False])
async def test_power_fails_on_the_writer_before_its_disk_has_a_save_that_it_has_sent(world, monkeypatch, peer_has_it):
    await world.begin()
    await save(world, in_place, 1)
    with monkeypatch.context() as patch, pytest.raises(CopyFailed):
        for name in ["n1"] if peer_has_it else world.members:
            patch.setattr(world[name].store, "flush", Mock(side_effect=OSError("no power")))
        await save(world, in_place, 2)
    (draft,) = world["n1"].path.glob(".rankdeck/shared/*/blobs/*.draft")
    for path in (draft, world["n1"].path / "snapshot.pt"):
        status = path.stat()
        path.write_bytes(bytes(status.st_size))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    world.crash(rebooted="n1")
    assert await world.begin() == {"snapshot.pt": archive(2 if peer_has_it else 1)}


async def test_a_large_file_reaches_a_peer_while_its_writer_is_still_capturing_it(world, monkeypatch):
    await world.begin()
    world.write("n1", "snapshot.pt", archive(1))
    slow_disk, capture = threading.Event(), world["n1"].workdir.capture
    monkeypatch.setattr(world["n1"].workdir, "capture", lambda files: slow_disk.wait(60) and capture(files))
    following = asyncio.create_task(world.wait(4))
    await asyncio.to_thread(wait_until, lambda: world["n2"].blobs() == [archive(1)])
    assert world["n2"].contents() == {} and world["n1"].blobs() == []
    monkeypatch.setattr(world["n1"].store, "read", read := Mock(wraps=world["n1"].store.read))
    slow_disk.set()
    await following
    assert [node.contents() for node in world.nodes.values()] == [{"snapshot.pt": archive(1)}] * 3
    assert read.call_count == 1, "only n3 still had to fetch it"


async def test_files_that_were_sent_early_and_never_made_a_save_do_not_pile_up(world):
    await world.begin()
    await save(world, pair_in_place, 1)
    for name, step in (("brief", 2), ("briefer", 3)):
        world.write("n1", f"out/{name}.pt", archive(step))
        await world.leader.copy_finished_save()
        await asyncio.to_thread(
            wait_until, lambda step=step: sorted(world["n2"].blobs()) == sorted([archive(1), archive(1), archive(step)])
        )
        (world["n1"].path / f"out/{name}.pt").unlink()
    await world.begin()
    assert world["n2"].blobs() == [archive(1)] * 2


@pytest.mark.parametrize("captured", [True, False])
async def test_a_file_that_is_overwritten_while_it_is_sent_early_is_never_a_mix_of_both(world, captured):
    await world.begin()
    world.write("n1", "out/state", old := b"a" * 3 * store.CHUNK)
    workdir = world["n1"].workdir
    file = workdir.changes(world.now)["out/state"].file
    first = next(chunks := workdir.read_early("out/state", file))
    if captured:
        workdir.capture({"out/state": file})
    world.write("n1", "out/state", old.upper())
    with contextlib.nullcontext() if captured else pytest.raises(FileNotFoundError):
        assert b"".join([first, *chunks]) == old


async def test_rotation_frees_every_disk(world):
    await world.begin()
    for step in range(1, 6):
        await save(world, hugging_face, step)
    for node in world.nodes.values():
        assert sorted(os.listdir(node.path / "out")) == ["checkpoint-4", "checkpoint-5"]
        assert len(list(node.path.glob(".rankdeck/shared/*/blobs/*"))) == len(node.contents())


async def test_a_node_that_went_on_alone_loses_although_its_clock_is_ahead_and_keeps_what_it_had(world):
    await world.begin()
    await save(world, in_place, 1)
    world.leader = Leader(lambda n, call: world[n].member.answer(call), world.attempt, ("n1",), 1, lambda: world.now)
    for step in (7, 8, 9):
        await save(world, in_place, step)
    await world.begin("n2", "n3")
    await save(world, in_place, 2)
    assert (await world.begin())["snapshot.pt"] == archive(2)
    assert [path.read_bytes() for path in world["n1"].kept] == [archive(9)] and not world["n2"].kept


async def test_files_from_before_shared_was_set_are_joined_and_none_is_destroyed(world):
    world.write("n1", "snapshot.pt", archive(5))
    world.write("n2", "snapshot.pt", archive(3))
    world.write("n3", "snapshot.pt", archive(5))
    world.write("n3", "out/notes", b"mine")
    assert await world.begin() == {"snapshot.pt": archive(5), "out/notes": b"mine"}
    assert [path.read_bytes() for node in world.nodes.values() for path in node.kept] == [archive(3)]


async def test_between_runs_what_is_gone_from_one_node_comes_back_and_what_is_gone_from_all_does_not(world):
    await world.begin()
    await save(world, pair_in_place, 1)
    before = await world.begin(stage="closing")
    shutil.rmtree(world["n1"].path / "out")
    assert await world.begin(stage="closing") == before
    world.write("n2", "out/model.pt", archive(50))
    assert (await world.begin(stage="closing"))["out/model.pt"] == archive(50)
    for node in world.nodes.values():
        shutil.rmtree(node.path / "out")
    assert await world.begin() == {}


async def test_nodes_on_one_disk_copy_nothing_to_each_other_and_heed_each_others_open_files(tmp_path, monkeypatch):
    world = World(tmp_path, monkeypatch, same_disk=["n2"])
    await world.begin()
    writing = world.writing("n2", "out/state", b"long enough")
    next(writing), next(writing)
    await world.wait(4)
    assert world["n3"].contents() == {}
    next(writing)
    await world.wait(4)
    assert world["n3"].contents() == {"out/state": b"long enough"} and not world["n2"].kept


async def test_an_open_log_holds_up_no_save_and_links_follow(world):
    await world.begin()
    next(world.writing("n1", "out/progress.txt", b"x"))
    world.write("n1", "out/train.log", b"loss 1\n")
    world["n1"].open.add(str(world["n1"].path / "out/train.log"))
    world.write("n1", "out/epoch=1.ckpt", archive(1))
    (world["n1"].path / "out/last.ckpt").symlink_to(world["n1"].path / "out/epoch=1.ckpt")
    await world.wait(4)
    assert world["n2"].contents().keys() == {"out/train.log", "out/epoch=1.ckpt", "out/last.ckpt"}
    assert os.readlink(world["n2"].path / "out/last.ckpt") == "epoch=1.ckpt"


async def test_a_longer_shared_list_keeps_the_order_of_saves(tmp_path, monkeypatch):
    world = World(tmp_path, monkeypatch, roots=("snapshot.pt",))
    await world.begin()
    await save(world, in_place, 1)
    await world.begin("n2", "n3")
    await save(world, in_place, 2)
    assert (await World(tmp_path, monkeypatch).begin())["snapshot.pt"] == archive(2)


async def test_a_full_disk_names_its_node_keeps_its_whole_save_and_holds_up_no_other(world, monkeypatch):
    await world.begin()
    await save(world, in_place, 1)
    usage = shutil.disk_usage
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: usage(path)._replace(free=0 if "/n2/" in str(path) else 10**9))
        with pytest.raises(CopyFailed, match="the disk is full") as failure:
            await save(world, in_place, 2)
    assert failure.value.node == "n2"
    assert [resumed_step(in_place, node.contents()) for node in world.nodes.values()] == [2, 1, 2]
    await world.wait(1)
    assert resumed_step(in_place, world["n2"].contents()) == 2


async def test_a_channel_refuses_another_key_and_a_replay():
    async def pair():
        return [await asyncio.open_connection(sock=end) for end in socket.socketpair()]

    near, far = (Channel(*ends) for ends in await pair())
    results = await asyncio.gather(near.greet("key", True), far.greet("guess", False), return_exceptions=True)
    assert all(isinstance(result, ConnectionError) for result in results)
    ends = await pair()
    near, far = (Channel(*end) for end in ends)
    await asyncio.gather(near.greet("key", True), far.greet("key", False))
    await near.send(b"once")
    frame = await ends[1][0].readexactly(40)
    ends[0][1].write(frame + frame)
    assert await far.receive() == b"once"
    with pytest.raises(ConnectionError):
        await far.receive()


async def test_a_save_that_every_node_deleted_before_a_crash_is_put_back(world):
    await world.begin()
    for name in world.members:
        world.write(name, "out/epoch_1.pt", archive(1))
    await world.wait(10)
    for name in world.members:
        (world[name].path / "out/epoch_1.pt").unlink()
        next(world.writing(name, "out/epoch_2.pt", archive(2)))
    world.crash()
    assert await world.begin() == {"out/epoch_1.pt": archive(1)}


async def test_a_file_that_comes_after_its_checkpoint_was_taken_is_copied_too(world):
    await world.begin()
    for name in ("config.json", "optimizer.pt", "rng_state_0.pth", "trainer_state.json"):
        world.write("n1", f"out/checkpoint-1/{name}", b"{}" if name.endswith("json") else archive(1))
    await world.wait(10)
    world.write("n2", "out/checkpoint-1/rng_state_1.pth", archive(1))
    await world.wait(70)
    assert "out/checkpoint-1/rng_state_1.pth" in world["n3"].contents()
