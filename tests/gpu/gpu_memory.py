"""The trainer's memory on a GPU: a 7B model on a small card, and the trainer beside Liger's kernels.

The 7B model has random weights, and takes 15 GB in the temporary folder while its test runs.
"""

import importlib.util
import math
import shutil

import pytest

from tests.benchmarks.trainer_memory import (
    GIB,
    HUGGING_FACE,
    QWEN_7B,
    QWEN_WORDS,
    TRAINER,
    estimate,
    flags_for,
    measure,
    save_random,
)

# The trainer caps torch's allocator at what it finds free, so this makes any card a small one.
CAPPED = """
import runpy, torch
from rankdeck.runner.train import hardware
if torch.cuda.is_available():
    really_free = hardware.free_memory
    hardware.free_memory = lambda device: min(really_free(device), {room} - torch.cuda.memory_reserved(device))
else:
    hardware.free_main_memory = lambda with_swap=False: {room}
runpy.run_module("rankdeck.runner.train", run_name="__main__")
"""
HALF_A_BILLION = {
    "vocab_size": QWEN_WORDS,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "tie_word_embeddings": True,
}
FOR_A_CPU = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 12}


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "model"
    shutil.rmtree(tmp_path / "model", ignore_errors=True)


@pytest.mark.timeout(900)
def test_a_7b_model_trains_in_4_bit_within_7_gib(device, folder):
    sizes, length, room = (QWEN_7B, 2048, 7 * GIB) if device == "cuda" else (FOR_A_CPU, 512, 2**23)
    flags = flags_for(save_random(folder, "qwen2", "bfloat16", **sizes), length, 2, 2, "--load-in-4bit")
    program = ["-c", CAPPED.format(room=room)]
    run = measure(program, flags)
    assert "uses gradient checkpointing" in run.log
    assert all(map(math.isfinite, run.losses))
    assert estimate(program, flags) == pytest.approx(run.peak, rel=0.15)
    assert device == "cpu" or run.peak <= room


@pytest.mark.parametrize("liger", [False, True], ids=["Hugging Face", "Liger"])
def test_beside_hugging_face_trainer(device, folder, capsys, liger):
    if liger and (device == "cpu" or not importlib.util.find_spec("liger_kernel")):
        pytest.skip("Liger's kernels need a GPU and liger-kernel, which `make test-gpu` installs")
    sizes, length, steps = (HALF_A_BILLION, 2048, 8) if device == "cuda" else (FOR_A_CPU, 64, 3)
    model = save_random(folder, "qwen2", "bfloat16", **sizes)
    flags = flags_for(model, length, 1, steps, "--lora", "--gradient-checkpointing")
    theirs, ours = measure(HUGGING_FACE + ["--liger"] * liger, flags), measure(TRAINER, flags)
    speed, memory = ours.tokens_per_second / theirs.tokens_per_second, ours.peak / theirs.peak
    with capsys.disabled():
        print(f"\n{speed:.2f}x the tokens a second of {'Liger' if liger else 'peft'}, in {memory:.2f}x the memory")
    assert ours.losses == pytest.approx(theirs.losses, rel=0.01)
    if device == "cuda" and not liger:
        assert memory <= 0.6
