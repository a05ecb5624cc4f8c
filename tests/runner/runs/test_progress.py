import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.runs.logs import LogLine
from rankdeck.runner.runs.progress import MAX_POINTS, TrainingProgress


def read(*texts, training=None, attempt=1, rank=0, start=0):
    training = training or TrainingProgress()
    training.read(LogLine(start + 2 * at, "n1", attempt, rank, text) for at, text in enumerate(texts))
    return training


@pytest.mark.parametrize(
    ("text", "step", "steps", "loss"),
    [
        ("step 412/1500  loss 1.4213  5120.0 samples/s", 412, 1500, 1.4213),
        ("loss: 1.23", None, None, 1.23),
        ("step=7 loss=2e-3 lr=0.1", 7, None, 0.002),
        ("[rank0]: Epoch [1/5], Step [100/600], Loss: 0.2541", 100, 600, 0.2541),
        ("iter 20: loss 3.1400, time 12.1ms", 20, None, 3.14),
        ("train_loss=0.5 val_loss=0.9", None, None, 0.5),
        ("val_loss=0.9 train/loss=0.5", None, None, 0.5),
        ("{'loss': '2.301', 'grad_norm': '1.2', 'epoch': '0.1'}", None, None, 2.301),
        ('{"step": 3, "loss": 0.25}', 3, None, 0.25),
        ("loss: tensor(0.6931, grad_fn=<MeanBackward0>)", None, None, 0.6931),
        (" 41%|████      | 41/100 [00:10<00:14,  4.10it/s, loss=0.731]", 41, 100, 0.731),
        ("Training:  5%|▌ | 5/100 [00:10<03:10,  2.00s/it]", 5, 100, None),
    ],
)
def test_common_output(text, step, steps, loss):
    training = read(text)
    assert (training.step, training.steps, training.loss) == (step, steps, loss)


@pytest.mark.parametrize(
    "text",
    [
        "val_loss=0.9",
        "Validation loss: 0.31",
        "Test set: Average loss: 0.0512, Accuracy: 9833/10000",
        "{'eval_loss': 0.4, 'eval_runtime': 1.2}",
        "{'train_runtime': 12.1, 'train_loss': 2.1}",
        "loss_scale=65536 aux_loss=0.1",
        "    loss = 0.5 * error.square()",
        "0% packet loss: 12.5%",
        "using loss 2 of 3",
        "Step 1/3 : FROM debian",
        "Loading checkpoint shards:  50%|█████ | 1/2 [00:03<00:03,  3.10s/it]",
        "Map:  10%|█ | 100/1000 [00:01<00:09, 99.0 examples/s]",
        " 50%|█████     | 5/10 [00:01<00:01,  4.10it/s]",
    ],
)
def test_what_is_not_training_progress_shows_nothing(text):
    training = read(text)
    assert (training.step, training.loss, training.speed) == (None, None, None)


def test_the_hugging_face_trainers_bar_gives_the_step_and_its_evaluation_bar_does_not():
    def bar(step, steps=100):
        return f" {step}%|█ | {step}/{steps} [00:10<01:30,  1.00it/s]"

    training = read(bar(10), "{'loss': 2.0, 'epoch': 0.1}", bar(20), "{'loss': 1.5, 'epoch': 0.2}", bar(3, 7), bar(21))
    assert (training.step, training.steps, training.losses.points) == (21, 100, [(10, 2.0), (20, 1.5)])
    assert training.seconds_left == pytest.approx(79 / (11 / 8))


def test_the_built_in_trainer():
    training = read(
        "step 10/110  loss 2.0000  64.0 samples/s  8192 tokens/s",
        "step 20/110  loss 1.0000  65.0 samples/s  8320 tokens/s",
        "ranks  share 48% 28% 24%  waiting 20% 1% 16%",
    )
    assert (training.speed, training.unit, training.seconds_left) == (8320, "tokens", 18)
    assert training.shares == (0.48, 0.28, 0.24) and training.laggard == (1, pytest.approx(0.18))
    assert training.silence(10) is None and training.silence(62) == 60
    assert read("ranks  share 50% 50%  waiting 2% 5%", "ranks  share 50% 50%  waiting 60% 0%").laggard is None


def test_only_the_lowest_rank_that_reports_is_heard():
    training = read("step 1 loss 9.0", rank=2)
    read("step 1 loss 1.0", training=training, rank=1)
    read("step 2 loss 9.0", training=training, rank=2)
    assert training.losses.points == [(1, 1.0)]


def test_a_new_attempt_replaces_the_steps_that_it_repeats():
    training = read(*(f"step {step} loss 2.0" for step in (1, 2, 3, 4)))
    read("step 3 loss 1.0", training=training, attempt=2, start=100)
    assert training.losses.points == [(1, 2.0), (2, 2.0), (3, 1.0)] and training.speed is None


def test_steps_that_start_over_give_no_time_left():
    training = read(*(f"step {step}/3 loss {loss}.0" for loss, step in enumerate((1, 2, 3, 1, 2))))
    assert [loss for _, loss in training.losses.points] == [0, 1, 2, 3, 4]
    assert not training.by_step and training.seconds_left is None


def test_a_diverged_loss_is_shown_but_not_plotted():
    training = read("step 1 loss 1.0", "step 2 loss nan")
    assert math.isnan(training.loss) and training.losses.points == [(1, 1.0)]


def test_a_long_run_keeps_its_ends_in_few_points():
    steps = [step for step, _ in read(*(f"step {step} loss 1.0" for step in range(1, 5001))).losses.points]
    assert MAX_POINTS // 2 <= len(steps) <= MAX_POINTS and (steps[0], steps[-1]) == (1, 5000)


WORDS = ["step ", "loss", "=", " ", "/", "0", "17", "1e999", ".", "nan", "%|", "| ", " [0<0, 1it", " tokens/s", ","]


@given(st.lists(st.tuples(st.integers(0, 3), st.lists(st.sampled_from(WORDS) | st.text(max_size=2)).map("".join))))
def test_any_output_gives_points_in_order(lines):
    training = TrainingProgress()
    training.read(LogLine(at, "n1", attempt, 0, text) for at, (attempt, text) in enumerate(lines))
    places = [x for x, _ in training.losses.points]
    assert places == sorted(places) and all(math.isfinite(y) for _, y in training.losses.points)
    assert (training.seconds_left or 0) >= 0


@pytest.mark.parametrize(("gap", "points"), [(0.0001, 20), (0.01, 200)])
def test_only_a_flood_is_skimmed_and_its_last_line_counts(gap, points):
    training = TrainingProgress()
    training.skim([LogLine(step * gap, "n1", 1, 0, f"step {step} loss {step}.5") for step in range(200)])
    assert (training.step, training.loss, len(training.losses.points)) == (199, 199.5, points)
