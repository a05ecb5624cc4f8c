"""Nothing is irreversible: which saves and files are kept, and which deletions spread."""

import os
import shutil
import tarfile
from pathlib import Path

import pytest

from rankdeck.runner.agent.shared.model import CopyFailed, File
from rankdeck.runner.agent.shared.rules import newest_checkpoint

from .world import World, archive, hugging_face, in_place, pair_in_place, resumed_step, save


@pytest.fixture
def world(tmp_path, monkeypatch):
    return World(tmp_path, monkeypatch)


async def test_the_save_before_the_newest_is_kept_and_a_picture_is_no_save(world):
    await world.begin()
    for step in (1, 2, 3):
        await save(world, in_place, step)
    world.write("n1", "out/loss.png", b"picture")
    await world.train(20)
    assert "out/loss.png" in world["n2"].contents()
    assert all(node.held() == {3: None, 2: "previous"} for node in world.nodes.values())
    assert [held.step for held in world["n2"].store.held()] == [9, 5]
    await world.finish()
    assert await world.begin(from_save=2) == {"snapshot.pt": archive(2)}
    assert world["n3"].held() == {4: None, 3: "set-back"}
    with pytest.raises(CopyFailed, match="holds save 1"):
        await world.begin(from_save=1)


async def test_the_save_that_attempts_did_not_resume_from_outlasts_them_all(world):
    await world.begin()
    await world.train(), await world.train(), await world.train()
    await save(world, in_place, 1000)
    for _ in range(2):
        await world.end(1)
        await world.begin(resumes=False)
        for step in (150, 300, 450):
            await save(world, in_place, step)
        assert world.leader.not_resumed
    assert all(node.held() == {7: None, 6: "previous", 1: "not-resumed"} for node in world.nodes.values())
    await world.end(1)
    assert await world.begin(from_save=1) == {"snapshot.pt": archive(1000)}
    await save(world, in_place, 1100)
    assert not world.leader.not_resumed and world["n1"].store.save.step == 13 + 1


async def test_a_new_run_that_begins_anew_is_not_blamed_and_the_last_runs_save_is_kept(world):
    await world.begin()
    await save(world, in_place, 9)
    await world.finish()
    await world.begin(resumes=False, run="next")
    for step in (1, 2, 3):
        await save(world, in_place, step)
    assert not world.leader.not_resumed and world["n2"].held()[1] == "earlier-run"


async def test_the_last_save_before_the_loss_went_nan_is_kept(world):
    await world.begin()
    for step in range(1, 7):
        await save(world, in_place, step)
        world["n1"].losses = min(step, 2), step > 3
    assert world["n3"].held() == {6: None, 5: "previous", 2: "before-nan"}


async def test_a_full_disk_costs_the_save_before_the_newest_first(world, monkeypatch):
    await world.begin()
    for step in (1, 2):
        await save(world, in_place, step)
    usage, size = shutil.disk_usage, len(archive(0))

    def room_for_three(path):
        return usage(path)._replace(free=(3 - len(world["n2"].blobs())) * size if "/n2/" in str(path) else 10**9)

    monkeypatch.setattr(shutil, "disk_usage", room_for_three)
    await save(world, in_place, 3)
    assert world["n2"].held() == {3: None, 2: "previous"}


async def test_what_a_user_deletes_on_some_nodes_is_put_back_with_a_warning(world):
    await world.begin()
    await save(world, pair_in_place, 1)
    for name in ("n1", "n2"):
        os.remove(world[name].path / "out/model.pt")
    world.write("n1", "out/new.pt", archive(2))
    await world.train()
    assert [node.put_back for node in world.nodes.values()] == [["out/model.pt"], ["out/model.pt"], []]
    await world.finish()
    shutil.rmtree(world["n2"].path / "out")
    world.write("n2", "out/notes.pt", archive(3))
    assert (await world.begin()).keys() == {"out/model.pt", "out/optimizer.pt", "out/new.pt", "out/notes.pt"}
    assert "out/optimizer.pt" in world["n2"].put_back


async def test_what_a_user_deletes_on_all_nodes_is_gone_but_can_be_had_again(world):
    await world.begin()
    await save(world, pair_in_place, 1)
    await world.finish()
    for node in world.nodes.values():
        shutil.rmtree(node.path / "out")
    assert await world.begin() == {}
    await world.finish()
    assert resumed_step(pair_in_place, await world.begin(from_save=1)) == 1


async def test_a_deletion_on_the_only_node_of_a_smaller_run_does_not_spread(world):
    await world.begin()
    await save(world, in_place, 1)
    await world.finish()
    os.remove(world["n2"].path / "snapshot.pt")
    assert await world.begin("n2") == {"snapshot.pt": archive(1)}


async def test_what_the_script_deletes_at_its_end_stays_deleted(world):
    await world.begin()
    world.write("n1", "out/resume.pt", archive(1))
    await world.train()
    world.delete("n1", "out/resume.pt")
    await world.finish()
    assert await world.begin() == {} and not any(node.put_back or node.kept for node in world.nodes.values())


async def test_fresh_sets_everything_aside_also_on_a_node_that_was_away(world):
    await world.begin()
    await save(world, pair_in_place, 1)
    await world.end(-9, rebooted="n1")
    assert await world.begin("n1", "n2", fresh=True) == {}
    assert [len(world[name].kept) for name in ("n1", "n2")] == [2, 2]
    await world.finish()
    assert await world.begin() == {} and world["n3"].held() == {1: "previous"}


async def test_a_slower_node_finds_its_own_old_checkpoint_when_it_comes_to_delete_it(world):
    await world.begin()
    for name in world.members:
        world.write(name, "out/epoch_1.pt", archive(1))
    await world.train()
    for name in world.members:
        world.write(name, "out/epoch_2.pt", archive(2))
        world.delete(name, "out/epoch_1.pt")
        await world.train(20)
    await world.finish()
    assert await world.begin() == {"out/epoch_2.pt": archive(2)}


async def test_a_nodes_own_version_of_a_file_is_set_aside_and_never_dropped(world):
    await world.begin()
    for rank, name in enumerate(world.members[:2]):
        world.write(name, "out/model.pt", archive(rank))
        world.write(name, "out/train.log", b"rank %d" % rank)
    await world.train()
    await world.finish()
    assert world["n2"].contents() == {"out/model.pt": archive(0), "out/train.log": b"rank 0"}
    assert [path.read_bytes() for path in world["n2"].kept] == [archive(1), b"rank 1"]


async def test_a_log_that_a_rank_holds_open_is_not_replaced_under_it(world):
    world.write("n1", "out/train.log", b"start\n")
    await world.begin()
    with (path := world["n2"].path / "out/train.log").open("ab") as log:
        world["n2"].open.add(str(path))
        world.write("n1", "out/train.log", b"start\nrank 0\n")
        await save(world, in_place, 1)
        log.write(b"rank 1\n")
    await world.finish()
    assert [path.read_bytes() for path in world["n2"].kept] == [b"start\nrank 1\n"]


async def test_what_a_script_writes_to_set_itself_up_is_nothing_to_resume_from(world):
    await world.begin(steps=False)
    world.write("n1", "out/vocabulary.pkl", b"words")
    await world.wait(4)
    await world.train()
    assert "out/vocabulary.pkl" in world["n2"].contents() and not world["n2"].store.save.checkpoint
    await save(world, in_place, 1)
    first = world["n2"].store.held()
    await world.end(1)
    await world.begin(steps=False)
    world.write("n1", "out/vocabulary.pkl", b"words")
    await world.wait(40)
    await world.train()
    assert world["n2"].store.held() == first


async def test_a_checkpoint_that_is_written_again_before_the_first_step_keeps_its_step(world):
    """As nanoGPT's is, which begins with an evaluation."""
    await world.begin()
    await save(world, in_place, 1)
    await world.end(1)
    await world.begin(steps=False)
    world.write("n1", "snapshot.pt", archive(1))
    await world.wait(4)
    await world.train()
    assert [held.step for held in world["n2"].store.held()] == [1, 1]


@pytest.mark.parametrize("start", [{"fresh": True}, {"from_save": 1}])
async def test_a_launch_goes_back_only_once_whichever_node_leads(world, start):
    await world.begin()
    for step in (1, 2):
        await save(world, in_place, step)
    await world.finish()
    await world.begin("n1", "n3", launch="second", **start)
    await save(world, in_place, 3)
    await world.end(1)
    assert await world.begin("n2", "n3", launch="second", **start) == {"snapshot.pt": archive(3)}


@pytest.mark.parametrize(
    ("written", "before", "expected"),
    [
        ("out/checkpoint-20/optimizer.pt out/checkpoint-20/global_step20/a.pt", "", "out/checkpoint-20"),
        (
            "logs/version_0/checkpoints/last.ckpt logs/version_0/checkpoints/epoch=3.ckpt",
            "",
            "logs/version_0/checkpoints/last.ckpt",
        ),
        (
            "outputs/2027-01-05/12-00-00/ckpt.pt outputs/2027-01-05/12-00-00/state.json",
            "",
            "outputs/2027-01-05/12-00-00/ckpt.pt",
        ),
        ("out/model.safetensors", "out/checkpoint-10", "out/checkpoint-10"),
        ("out/best.pt", "out/last.pt", "out/last.pt"),
        ("model7/ckpt.pt", "", "model7/ckpt.pt"),
        ("out/best_model.pt out/history.npy", "", "out/best_model.pt"),
        ("out/model.pt out/optimizer.pt out/scheduler.pt", "", "out/model.pt"),
        ("out/model_v2/checkpoint-500/optimizer.pt", "", "out/model_v2/checkpoint-500"),
        ("out/epochs3/ckpt.pt", "", "out/epochs3/ckpt.pt"),
        ("out/20270105/checkpoint-500/optimizer.pt", "", "out/20270105/checkpoint-500"),
        ("out/20270105/500/.metadata", "", "out/20270105/500"),
        ("out/dcp/.metadata out/dcp/__0_0.distcp", "", "out/dcp"),
    ],
)
def test_the_checkpoint_to_resume_from(written, before, expected):
    paths = ["out/checkpoint-10/optimizer.pt", "out/last.pt", *written.split()]
    assert newest_checkpoint({path: File(1, at) for at, path in enumerate(paths)}, written.split(), before) == expected


async def test_a_save_that_the_last_release_stored_resumes_on_a_node_that_never_had_it(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[3] / "data/shared-65870bb.tar") as stored:
        stored.extractall(tmp_path, filter="tar")
    world = World(tmp_path, monkeypatch)
    assert resumed_step(hugging_face, await world.begin()) == 2
    assert world["n3"].store.save.checkpoint == "out/checkpoint-2"
    assert {path.parent.name for path in world["n1"].kept} == {"checkpoint-3"}, "the half that a crash left"
    await save(world, hugging_face, 3)
    assert list(world["n1"].held().values())[:2] == [None, "previous"]
