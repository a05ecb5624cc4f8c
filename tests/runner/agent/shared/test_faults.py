"""When a save counts as finished: random scripts, pauses, deletions and faults, against a model."""

import asyncio
import contextlib
import os
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankdeck.runner.agent.shared.model import CopyFailed

from .world import (
    STYLES,
    World,
    archive,
    distributed_in_place,
    hugging_face,
    in_place,
    next_tick,
    pair_in_place,
    resumed_step,
    save,
    state_then_model,
    two_folders,
)


async def play(world, style, chance):
    """The model is `safe`, the newest step that a surviving node has held, and `step`, the newest that was begun."""
    pauses = [0.1, 4, 40] if world.has_optimizer else [0.1, 2]
    # Only a step says that one node's part is newer than another's: their files' dates cannot be compared.
    may_hurry = world.has_optimizer or style is not distributed_in_place

    async def write(parts):
        for _ in parts:
            if chance.random() < 0.3:
                # A file that stays open for a minute is reported.
                with contextlib.suppress(CopyFailed):
                    await world.wait(chance.choice(pauses))

    await world.begin()
    await save(world, style, safe := 1)
    step = 1
    for _ in range(4):
        for _ in range(chance.randint(0, 2)):
            await write(style(world, step := step + 1))
            if chance.random() < 0.3 and may_hurry:
                # The next save comes before a keeper has looked.
                world.step()
                world.now += 1
                continue
            await world.train(70)
            assert {resumed_step(style, world[name].contents()) for name in world.members} == {safe := step}
            if chance.random() < 0.3:
                # A user makes room on a node that is not the first.
                victim = world[chance.choice(world.members[1:])]
                os.remove(victim.path / chance.choice(sorted(victim.contents())))
        await write(zip(range(chance.randint(0, 25)), style(world, step := step + 1), strict=False))
        lost = chance.choice([None, None, *world.members])
        await world.end(chance.choice([1, -9]), rebooted=lost)
        contents = await world.begin(*(name for name in world.nodes if name != lost or chance.random() < 0.3))
        resumed = resumed_step(style, contents)
        assert safe <= resumed <= step
        safe = resumed
        world.now += 40


@pytest.mark.parametrize("has_optimizer", [True, False])
@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=max(1, settings().max_examples // 30))
@given(seed=st.integers(0, 1 << 32))
def test_an_attempt_begins_from_one_whole_save_and_no_copied_one_is_lost(tmp_path_factory, style, has_optimizer, seed):
    with pytest.MonkeyPatch.context() as patch:
        world = World(tmp_path_factory.mktemp("world"), patch, has_optimizer=has_optimizer)
        asyncio.run(play(world, style, random.Random(seed)))


@pytest.fixture
def world(tmp_path, monkeypatch):
    return World(tmp_path, monkeypatch)


async def test_a_pause_of_minutes_between_two_files_makes_no_save(world):
    await world.begin()
    await save(world, two_folders, 200)
    world.write("n1", "out/model/weights.pt", archive(300))
    await world.wait(300)
    await world.end(-9, rebooted="n1")
    assert resumed_step(two_folders, await world.begin("n2", "n3")) == 200


@pytest.mark.parametrize("style", STYLES)
async def test_a_save_is_copied_during_the_evaluation_that_follows_it(world, style):
    await world.begin()
    for step, seconds in ((1, 40), (2, 4)):
        for _ in style(world, step):
            pass
        await world.wait(seconds)
        assert resumed_step(style, world["n2"].contents()) == step
        await world.train(20)


@pytest.mark.parametrize(("steps_after", "code", "earlier"), [(1, -9, 0), (0, 1, 0), (0, -9, 1)])
@pytest.mark.parametrize("style", STYLES)
async def test_a_save_that_was_finished_just_before_a_crash_is_kept(world, style, steps_after, code, earlier):
    await world.begin()
    if earlier:
        await save(world, style, 1)
    for _ in style(world, 2):
        pass
    for _ in range(steps_after):
        world.step()
    await world.end(code)
    assert resumed_step(style, await world.begin()) == 2


async def test_half_of_a_first_save_is_set_aside(world):
    await world.begin()
    world.write("n1", "out/model.pt", archive(1))
    await world.end(-9)
    assert await world.begin() == {} and [path.read_bytes() for path in world["n1"].kept] == [archive(1)]


@pytest.mark.parametrize("style", STYLES)
async def test_a_script_that_saves_at_every_step_is_followed(world, style):
    await world.begin()
    for step in range(1, 30):
        world.step()
        for _ in style(world, step):
            pass
        await world.wait(0.3)
    await world.end(-9, rebooted="n1")
    assert resumed_step(style, await world.begin("n2", "n3")) > 18


async def test_a_file_that_is_rewritten_all_the_time_holds_up_no_save(world):
    await world.begin()
    for _ in pair_in_place(world, 1):
        pass
    for count in range(12):
        world.write("n2", "out/status.json", b"%d" % count)
        world.step()
        await world.wait(0.5)
    assert resumed_step(pair_in_place, world["n3"].contents()) == 1


async def test_a_folder_that_the_script_gave_up_holds_up_no_later_save(world):
    await world.begin()
    await save(world, hugging_face, 1)
    world.write("n1", "out/checkpoint-2/config.json", b"{}")
    world.write("n1", "out/checkpoint-2/pytorch_model.bin", archive(2)[:20])
    await world.train(40)
    world.write("n1", "snapshot.pt", archive(3))
    await world.train()
    assert {path.rpartition("/")[0] for path in world["n2"].contents()} == {"out/checkpoint-1", ""}


async def test_a_checkpoint_that_stays_cut_short_is_named_and_replaces_nothing(world):
    await world.begin()
    await save(world, in_place, 1)
    world.write("n1", "snapshot.pt", archive(2)[:20])
    with pytest.raises(CopyFailed, match=r"snapshot\.pt stays open, cut short"):
        await world.train(100)
    assert world["n2"].contents() == {"snapshot.pt": archive(1)}


async def test_hundreds_of_files_written_twice_are_one_save_each_time(world):
    await world.begin()
    for step in (1, 2):
        for number in range(400):
            world.write("n1", f"out/{number}.npy", b"%d" % step)
        await world.train()
        assert set(world["n2"].contents().values()) == {b"%d" % step}
    assert world["n2"].held() == {2: None, 1: "previous"}


@pytest.mark.parametrize(("name", "content"), [("args.json", b"{'lr': 0.1, 'epochs': 10}"), ("results.json", b"")])
async def test_a_broken_note_in_a_new_folder_hides_no_checkpoint_there(world, name, content):
    await world.begin()
    world.write("n1", f"out/run/{name}", content)
    world.write("n1", "out/run/model.pt", archive(1))
    await world.train(60), await world.train()
    assert world["n2"].contents()["out/run/model.pt"] == archive(1)


async def test_a_checkpoint_that_was_given_up_hides_no_later_one_in_its_folder(world):
    await world.begin()
    world.write("n1", "out/run/epoch_1.pt", archive(1)[:20])
    await world.train(60)
    world.write("n1", "out/run/epoch_2.pt", archive(2))
    await world.train()
    assert world["n2"].contents() == {"out/run/epoch_2.pt": archive(2)}


async def test_a_last_save_counts_beside_a_json_file_that_is_no_json(world):
    await world.begin()
    world.write("n1", "out/model.pt", archive(1))
    world.write("n1", "out/results.json", b"{'accuracy': 0.9, 'loss': 0.1}")
    await world.finish()
    assert world["n2"].contents().keys() == {"out/model.pt", "out/results.json"}


@pytest.mark.parametrize("saves_first", [False, True])
async def test_exit_0_after_sigterm_vouches_only_for_what_was_written_since(world, saves_first):
    await world.begin()
    await save(world, pair_in_place, 1)
    if not saves_first:
        world.write("n1", "out/model.pt", archive(2))
    next_tick()
    world["n1"].member.end_attempt(world.attempt)
    if saves_first:
        next_tick()
        world.write("n1", "out/model.pt", archive(2))
    await world.end(0, is_told=True)
    assert (await world.begin())["out/model.pt"] == archive(2 if saves_first else 1)


async def test_a_slow_save_after_a_very_long_evaluation_is_not_taken_halfway(world):
    await world.begin()
    await save(world, pair_in_place, 1)
    await world.wait(900)
    for part in range(8):
        world.write("n1", f"out/checkpoint-2/shard_{part}.pt", archive(2))
        await world.wait(5)
        assert len(world["n2"].contents()) == 2
    await world.wait(40)
    assert len(world["n2"].contents()) == 10


async def test_a_file_that_takes_long_to_write_is_not_taken_for_a_log(tmp_path, monkeypatch):
    world = World(tmp_path, monkeypatch, has_optimizer=False)
    await world.begin()
    writing = world.writing("n1", "out/state.pkl", content := b"x" * (4 << 20))
    next(writing), next(writing)
    await world.wait(35)
    next(writing)
    await world.wait(2)
    assert world["n2"].contents() == {"out/state.pkl": content} and world["n2"].held() == {1: None}


async def test_a_file_that_two_saves_in_a_row_hold_open_is_not_taken_for_a_log(world):
    await world.begin()
    await save(world, state_then_model, 1)
    next(writing := state_then_model(world, 2))
    await world.wait(1)
    for _ in writing:
        pass
    world.step()
    next(writing := state_then_model(world, 3))
    await world.wait(40)
    next(writing), next(writing), next(writing)
    await world.end(-9)
    assert resumed_step(state_then_model, await world.begin()) == 1


async def test_checkpoints_that_come_quickly_under_any_suffix_are_not_taken_for_logs(world):
    await world.begin()
    for step in range(1, 25):
        world.write("n1", f"out/step_{step}.pkl", b"state")
        world.step()
        await world.wait(0.2)
    await world.train(20)
    assert world["n2"].store.save.checkpoint == "out/step_24.pkl"


@pytest.mark.parametrize(("earlier", "lost"), [(("n2", "n3"), "n1"), (("n2",), "n1"), (("n1", "n2"), "n3")])
async def test_a_save_is_not_whole_without_the_part_of_a_node_that_had_just_joined(world, earlier, lost):
    await world.begin(*earlier)
    await save(world, hugging_face, 1)
    await world.end(-9)
    await world.begin()
    for _ in hugging_face(world, 2):
        pass
    world.step()
    await world.end(1, rebooted=lost)
    assert resumed_step(hugging_face, await world.begin(*(name for name in world.nodes if name != lost))) == 1


async def test_without_an_optimizer_a_save_that_takes_a_minute_is_not_taken_halfway(tmp_path, monkeypatch):
    world = World(tmp_path, monkeypatch, has_optimizer=False)
    await world.begin()
    await save(world, hugging_face, 1)
    for _ in hugging_face(world, 2):
        await world.wait(2)
        held = world["n3"].store.save.files
        assert ("out/checkpoint-2" in held) == ("out/checkpoint-2/trainer_state.json" in held)
    await world.wait(4)
    assert resumed_step(hugging_face, world["n3"].contents()) == 2


async def test_without_an_optimizer_files_that_never_rest_or_end_as_usual_are_still_copied(tmp_path, monkeypatch):
    world = World(tmp_path, monkeypatch, has_optimizer=False)
    await world.begin()
    await save(world, pair_in_place, 1)
    for step in range(2, 12):
        world.write("n1", "out/model.pt", archive(step))
        await world.wait(10)
    assert world["n2"].contents()["out/model.pt"] != archive(1)


async def test_without_an_optimizer_an_earlier_deletion_does_not_hurry_a_save(tmp_path, monkeypatch):
    world = World(tmp_path, monkeypatch, has_optimizer=False)
    await world.begin()
    for step in (1, 2):
        await save(world, hugging_face, step)
    world.delete("n1", "out/checkpoint-1")
    await world.wait(200)
    world.write("n1", "out/checkpoint-3/config.json", b"{}")
    await world.wait(4)
    assert resumed_step(hugging_face, world["n2"].contents()) == 2


@pytest.mark.parametrize("parts_left", [0, 1])
async def test_a_step_does_not_vouch_for_what_a_later_deletion_leaves(world, parts_left):
    def write(step, names):
        for name in names:
            world.write("n1", f"out/{name}_{step}.pt", archive(step))

    def delete(step, names):
        for name in names:
            world.delete("n1", f"out/{name}_{step}.pt")

    parts = ["model", "optimizer"]
    await world.begin()
    write(1, parts)
    await world.train(70)
    delete(1, parts), write(2, parts[:parts_left])
    await world.wait(4)
    # Unseen by the keeper, the save is finished, the ranks step, and the folder is again as it was at the question.
    write(2, parts[parts_left:]), world.step(), delete(2, parts[parts_left:])
    await world.wait(4)
    await world.end(-9, rebooted="n1")
    assert await world.begin("n2", "n3") == {f"out/{name}_1.pt": archive(1) for name in parts}
