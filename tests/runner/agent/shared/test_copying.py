"""How saves get from node to node."""

import asyncio
import contextlib
import itertools
import os
import shutil
import socket
import threading
from unittest.mock import Mock

import pytest

from rankdeck.runner.agent.mesh.channel import Channel
from rankdeck.runner.agent.shared import listing, store, workdir
from rankdeck.runner.agent.shared.model import CopyFailed
from tests.lab import wait_until

from .world import World, archive, hugging_face, in_place, pair_in_place, resumed_step, save


@pytest.fixture
def world(tmp_path, monkeypatch):
    return World(tmp_path, monkeypatch)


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
    await world.end(-9, rebooted="n1")
    assert await world.begin() == {"snapshot.pt": archive(2 if peer_has_it else 1)}


async def test_a_large_file_reaches_a_peer_while_its_writer_is_still_capturing_it(world, monkeypatch):
    await world.begin()
    world.write("n1", "snapshot.pt", archive(1))
    slow_disk, capture = threading.Event(), world["n1"].workdir.capture
    monkeypatch.setattr(world["n1"].workdir, "capture", lambda files: slow_disk.wait(60) and capture(files))
    following = asyncio.create_task(world.train())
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
    folder = world["n1"].workdir
    file = folder.written(world.now)["out/state"].file
    first = next(chunks := folder.read_early("out/state", file))
    if captured:
        folder.capture({"out/state": file})
    world.write("n1", "out/state", old.upper())
    with contextlib.nullcontext() if captured else pytest.raises(FileNotFoundError):
        assert b"".join([first, *chunks]) == old


async def test_rotation_frees_every_disk(world):
    await world.begin()
    for step in range(1, 6):
        await save(world, hugging_face, step)
    for node in world.nodes.values():
        assert sorted(os.listdir(node.path / "out")) == ["checkpoint-4", "checkpoint-5"]
        assert len(node.blobs()) == len(node.contents()) * 3 / 2, "the save before adds checkpoint-3, and no more"


async def test_a_node_that_went_on_alone_loses_although_its_clock_is_ahead_and_keeps_what_it_had(world):
    await world.begin()
    await save(world, in_place, 1)
    world.lead(("n1",))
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


async def test_nodes_on_one_disk_copy_nothing_to_each_other_and_heed_each_others_open_files(tmp_path, monkeypatch):
    world = World(tmp_path, monkeypatch, same_disk=["n2"])
    await world.begin()
    writing = world.writing("n2", "out/state", b"long enough")
    next(writing), next(writing)
    await world.wait(4)
    assert world["n3"].contents() == {}
    next(writing)
    await world.train()
    assert world["n3"].contents() == {"out/state": b"long enough"} and not world["n2"].kept


async def test_an_open_log_holds_up_no_save_and_links_follow(world):
    await world.begin()
    next(world.writing("n1", "out/progress.txt", b"x"))
    world.write("n1", "out/train.log", b"loss 1\n")
    world["n1"].open.add(str(world["n1"].path / "out/train.log"))
    world.write("n1", "out/epoch=1.ckpt", archive(1))
    (world["n1"].path / "out/last.ckpt").symlink_to(world["n1"].path / "out/epoch=1.ckpt")
    await world.train()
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
    await world.train(10)
    for name in world.members:
        world.delete(name, "out/epoch_1.pt")
        next(world.writing(name, "out/epoch_2.pt", archive(2)))
    await world.end(-9)
    assert await world.begin() == {"out/epoch_1.pt": archive(1)}


async def test_a_file_that_comes_after_its_checkpoint_was_taken_is_copied_too(world):
    await world.begin()
    for name in ("config.json", "optimizer.pt", "rng_state_0.pth", "trainer_state.json"):
        world.write("n1", f"out/checkpoint-1/{name}", b"{}" if name.endswith("json") else archive(1))
    await world.train(10)
    world.write("n2", "out/checkpoint-1/rng_state_1.pth", archive(1))
    await world.train(70)
    assert "out/checkpoint-1/rng_state_1.pth" in world["n3"].contents()


async def test_empty_folders_stay_and_a_linked_folder_is_copied(world, tmp_path):
    (world["n1"].path / "out/run_1").mkdir(parents=True)
    (big := tmp_path / "big disk").mkdir()
    (world["n1"].path / "out/big").symlink_to(big)
    (big / "round").symlink_to(world["n1"].path)
    world.attempt = 1
    world.lead(world.members)
    await world.leader.align("opening")
    world.step()
    world.write("n1", "out/big/model.pt", archive(1))
    await world.train()
    await world.end(-9)
    world.attempt = 2
    world.lead(world.members)
    await world.leader.align("opening")
    assert all((node.path / "out/run_1").is_dir() for node in world.nodes.values())
    assert (world["n2"].path / "out/big/model.pt").read_bytes() == (big / "model.pt").read_bytes() == archive(1)
    assert (world["n1"].path / "out/big").is_symlink()


async def test_past_the_limit_the_largest_crowd_of_files_is_left_out_and_the_rest_goes_on(world, monkeypatch):
    monkeypatch.setattr(workdir, "MAX_FILES", 10)
    await world.begin()
    for number in range(20):
        world.write("n1", f"out/samples/{number}.png", b"picture")
    await save(world, in_place, 1)
    await world.finish()
    assert world["n2"].contents() == {"snapshot.pt": archive(1)} and len(world["n1"].contents()) == 21
    assert world["n1"].workdir.left_out == {"out/samples/*.png"}


async def test_a_disk_that_keeps_whole_seconds_and_no_modes_makes_no_new_saves(world, monkeypatch):
    await world.begin()
    world.write("n1", "snapshot.pt", archive(1))
    utime = os.utime
    monkeypatch.setattr(os, "utime", lambda path, ns: utime(path, ns=tuple(t - t % 10**9 for t in ns)))
    monkeypatch.setattr(os, "chmod", Mock(side_effect=PermissionError))
    monkeypatch.setattr(os, "sendfile", Mock(side_effect=OSError(22, "Invalid argument")))
    await world.train(), await world.train()
    await world.finish()
    assert all(node.held() == {1: None} and not node.kept for node in world.nodes.values())
    assert world["n2"].contents() == {"snapshot.pt": archive(1)}


async def test_a_path_in_the_home_folder_is_shared(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    world = World(tmp_path, monkeypatch, count=1, roots=("~/saves",))
    await world.begin()
    world.write("n1", "../saves/step_4/model.pt", archive(1))
    await world.train()
    assert world["n1"].store.save.checkpoint == "~/saves/step_4"
    await world.begin(fresh=True)
    assert [path.parts[-3:] for path in world["n1"].kept] == [("home", "saves", "step_4")]


async def test_a_rank_that_reads_a_save_back_waits_for_it_unless_it_wrote_it(world):
    await world.begin()
    await save(world, pair_in_place, 1)
    world.write("n1", "out/model.pt", archive(2))
    for name in ("n1", "n2"):
        (world[name].pipes / "waiting.x").touch()
        world[name].tell("waiting", token="x", path="out/model.pt")
    assert not (world["n1"].pipes / "waiting.x").exists()
    for _ in range(5):
        if (world["n2"].pipes / "waiting.x").exists():
            await world.leader.copy_finished_save()
            world.now += 0.25
    assert not (world["n2"].pipes / "waiting.x").exists() and world["n2"].contents()["out/model.pt"] == archive(2)


@pytest.mark.parametrize("obstacle", ["a full disk", "a question that waiting ranks cannot answer"])
async def test_no_rank_waits_for_ever(world, monkeypatch, obstacle):
    await world.begin()
    await save(world, pair_in_place, 1)
    world.write("n1", "out/model.pt", archive(2))
    await world.wait(2)
    if obstacle == "a full disk":
        usage = shutil.disk_usage
        monkeypatch.setattr(shutil, "disk_usage", lambda p: usage(p)._replace(free=0 if "/n2/" in str(p) else 10**9))
    (mark := world["n2"].pipes / "waiting.x").touch()
    world["n2"].tell("waiting", token="x", path="" if obstacle == "a full disk" else "out/optimizer.pt")
    for _ in range(5):
        with contextlib.suppress(CopyFailed):
            await world.leader.copy_finished_save()
        world.now += 30
    assert not mark.exists()


async def test_many_small_crowds_of_files_are_left_out_in_one_go(world, monkeypatch):
    monkeypatch.setattr(workdir, "MAX_FILES", 40)
    await world.begin()
    for outer, inner, name in itertools.product("abcd", "abcd", "abcde"):
        world.write("n1", f"out/cache/{outer}/{inner}/{name}.o", b"")
    monkeypatch.setattr(listing, "walk", walk := Mock(wraps=listing.walk))
    assert len(world["n1"].workdir.written(world.now)) <= 40 and walk.call_count == 2
