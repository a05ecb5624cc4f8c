import io
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from rankdeck.runner.train import tensorfile
from tests.runner.train import faults
from tests.runner.train.ranks import TINY_CNN, checkpoints, losses, metrics, start, train

FULL = (*TINY_CNN, "--sync", "full", "--checkpoint-every", 2)
FORMAT_1 = Path(__file__).parents[2] / "data/checkpoint-v1"


def same(expected):
    return pytest.approx(expected, abs=2e-5)


def name(step):
    return f"step-{step:08d}.safetensors"


def path(node, step):
    return node / "output/checkpoints" / name(step)


def flip_a_bit(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


@pytest.fixture(scope="module")
def eight_steps(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("node") for _ in range(3)]
    train(folders, *FULL, "--max-steps", 8)
    return folders


@pytest.fixture
def trained(eight_steps, nodes):
    """Three nodes with separate folders, after eight steps."""
    for source, node in zip(eight_steps, nodes, strict=True):
        shutil.copytree(source / "output", node / "output")
    return nodes


def test_every_node_keeps_the_last_few(trained):
    assert [checkpoints(node) for node in trained] == [[name(4), name(6), name(8)]] * 3
    assert all((node / "output/.rankdeck-output").read_bytes() == b"" for node in trained)


def test_resume_without_the_first_node(trained, one_process):
    train(trained[1:], *FULL, "--max-steps", 12)
    assert losses(trained[1]) == same(losses(one_process))
    final = load_file(trained[1] / "output/final/model.safetensors")
    expected = load_file(one_process / "output/final/model.safetensors")
    assert all(torch.allclose(final[each], expected[each], atol=1e-3) for each in expected)


def test_new_and_stale_nodes_get_the_newest_from_a_peer(trained, tmp_path, one_process):
    path(trained[1], 8).unlink()
    ranks = train([tmp_path, trained[1], trained[2]], *FULL, "--max-steps", 12)
    assert f"rank 0 gets {name(8)}" in ranks.log()
    assert f"rank 1 gets {name(8)}" in ranks.log()
    assert losses(tmp_path) == same(losses(one_process)[8:])


def test_the_same_step_of_another_attempt_is_replaced(trained, tmp_path):
    train([tmp_path], *FULL, "--max-steps", 8)
    train([trained[0], tmp_path], *FULL, "--max-steps", 8)
    assert path(tmp_path, 8).read_bytes() == path(trained[0], 8).read_bytes()


def test_a_damaged_copy_is_replaced_by_a_peers(trained, one_process):
    flip_a_bit(path(trained[0], 8), -5)
    ranks = train(trained[:2], *FULL, "--max-steps", 12)
    assert "is damaged" in ranks.log()
    assert "checkpoint of step 8" in ranks.log()
    assert losses(trained[0]) == same(losses(one_process))


def test_damaged_everywhere_falls_back_to_the_one_before(trained, one_process):
    flip_a_bit(path(trained[0], 8), 2000)
    os.truncate(path(trained[1], 8), 30_000)
    with (trained[0] / "output/metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    ranks = train(trained[:2], *FULL, "--max-steps", 12)
    assert all("is damaged" in ranks.log(rank) for rank in (0, 1))
    assert "checkpoint of step 6" in ranks.log()
    assert "step-00000008.damaged" in checkpoints(trained[0])
    assert losses(trained[0]) == same(losses(one_process))


def test_nodes_may_share_a_folder(tmp_path, one_process):
    train([tmp_path] * 3, *FULL, "--max-steps", 5)
    train([tmp_path] * 2, *FULL, "--max-steps", 12)
    assert checkpoints(tmp_path) == [name(8), name(10), name(12)]
    assert losses(tmp_path) == same(losses(one_process))


def test_other_settings_on_any_node_are_refused_and_nothing_changes(trained, tmp_path):
    before = {file: file.read_bytes() for file in trained[1].glob("output/[cm]*/*")}
    ranks = train([tmp_path, trained[1]], *FULL, "--max-steps", 12, "--lr", 0.5, status=2)
    assert "--lr is 0.003 there but 0.5 now" in ranks.log(0)
    assert {file: file.read_bytes() for file in trained[1].glob("output/[cm]*/*")} == before != {}
    assert len(metrics(trained[1])) == 8


def test_a_decaying_run_cannot_be_extended(tmp_path):
    train([tmp_path], *FULL, "--max-steps", 2, "--schedule", "cosine")
    ranks = train([tmp_path], *FULL, "--max-steps", 4, "--schedule", "cosine", status=2)
    assert "--max-steps is 2 there but 4 now" in ranks.log()


def test_another_sync_mode_resumes_with_a_warning(trained):
    ranks = train(trained[:2], *FULL, "--max-steps", 9, "--sync", "diloco")
    assert "warning: --sync is full in the checkpoint but diloco now" in ranks.log()


def test_a_finished_run_says_so_and_leaves_its_model(trained):
    ranks = train([trained[2]], *FULL, "--max-steps", 8)
    assert "already trained for 8 steps" in ranks.log()
    assert (trained[2] / "output/final/model.safetensors").exists()


def test_a_final_model_with_no_checkpoint_is_not_overwritten(trained):
    shutil.rmtree(trained[0] / "output/checkpoints")
    assert "Move it away" in train(trained[:1], *FULL, status=2).log()


def test_a_newer_format_is_refused_and_kept(trained):
    with path(trained[0], 9).open("wb") as file:
        tensorfile.write(file, {}, {"rankdeck_format": "2"})
    assert "Upgrade rankdeck" in train(trained[:1], *FULL, status=2).log()
    assert name(9) in checkpoints(trained[0])


def test_format_1_still_resumes(tmp_path):
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    (tmp_path / "output/checkpoints").mkdir(parents=True)
    shutil.copy(FORMAT_1 / name(40), path(tmp_path, 40))
    train([tmp_path], *expected["flags"], "--max-steps", 44)
    assert {str(each["step"]): each["loss"] for each in metrics(tmp_path)} == same(expected["losses"])


def test_a_loss_that_is_not_finite_leaves_the_last_checkpoint(nodes, one_process):
    ranks = train(nodes[:2], *FULL, "--max-steps", 12, prepare=faults.nan_in_fifth_pass_of_rank_1, status=1)
    assert "The loss is nan at step 5" in ranks.log(0)
    assert checkpoints(nodes[0]) == [name(2), name(4)]
    train(nodes[:1], *FULL, "--max-steps", 12)
    assert losses(nodes[0]) == same(losses(one_process))


@pytest.mark.parametrize("lacks_newest", [False, True])
def test_a_full_disk_is_named_on_every_rank_and_costs_no_checkpoint(trained, lacks_newest):
    if lacks_newest:
        path(trained[1], 8).unlink()
    before = checkpoints(trained[1])
    ranks = train(trained[:2], *FULL, "--max-steps", 12, prepare=faults.full_disk_on_rank_1, status=1)
    assert "On rank 1: Cannot write output/checkpoints/step-" in ranks.log(0)
    assert checkpoints(trained[1]) == before


def test_a_kill_in_mid_write_leaves_no_half_checkpoint(trained, one_process):
    train(trained[:1], *FULL, "--max-steps", 12, prepare=faults.killed_while_saving, status=-signal.SIGKILL)
    assert name(10) not in checkpoints(trained[0])
    train(trained[:1], *FULL, "--max-steps", 12)
    assert checkpoints(trained[0]) == [name(8), name(10), name(12)]
    assert losses(trained[0]) == same(losses(one_process))


def test_saving_by_the_clock(nodes):
    train(nodes[:2], *TINY_CNN, "--max-steps", 3, "--checkpoint-seconds", 1e-9)
    assert checkpoints(nodes[1]) == [name(1), name(2), name(3)]


def test_two_runs_cannot_share_an_output(tmp_path):
    first = start([tmp_path], *TINY_CNN, "--max-steps", 10**6)
    first.wait_for("step 1/")
    second = start([tmp_path / "elsewhere"], *TINY_CNN, "--output", tmp_path / "output").wait(None)
    first.processes[0].terminate()
    first.wait()
    assert second.processes[0].exitcode == 2
    assert "Another run is writing" in second.log()


def test_a_header_length_that_is_off_by_a_byte_of_white_space_is_noticed(tmp_path):
    file = tmp_path / "file.safetensors"
    with file.open("wb") as opened:
        tensorfile.write(opened, {"a": torch.frombuffer(bytearray(b"    "), dtype=torch.float32)}, {})
    flip_a_bit(file, 0)
    with pytest.raises(tensorfile.Damaged, match="wrong length"):
        tensorfile.verify(file)


@given(st.lists(st.lists(st.integers(0, 3), max_size=3), max_size=3), st.data())
def test_a_tensor_file_reads_back_and_any_changed_byte_is_noticed(tmp_path, shapes, data):
    torch.manual_seed(0)
    tensors = {f"é{index}": torch.randn(shape) for index, shape in enumerate(shapes)}
    buffer, file = io.BytesIO(), tmp_path / "file.safetensors"
    tensorfile.write(buffer, tensors, {"note": "x"})
    file.write_bytes(buffer.getvalue())
    tensorfile.verify(file)
    copies = {key: torch.zeros_like(each) for key, each in tensors.items()}
    assert tensorfile.read_into(file, copies) == set()
    for read in (copies, load_file(file)):
        assert all(torch.equal(read[key], each) for key, each in tensors.items())
    flip_a_bit(file, data.draw(st.integers(0, len(buffer.getvalue()) - 1)))
    with pytest.raises(tensorfile.Damaged):
        tensorfile.verify(file)
