"""Results on the screen at 80x24: the figure that is shown, compare, and who holds a node."""

import dataclasses
import math

import pytest

from rankdeck.runner.agent.model import logfile
from rankdeck.runner.agent.model.readings import Holder
from rankdeck.runner.agent.model.spec import Label
from rankdeck.runner.agent.runs import log_tails
from rankdeck.runner.runs.metrics import Curve
from rankdeck.tui.render.charts import Chart, series_of
from rankdeck.tui.render.plot import plotted
from tests.tui import recorded
from tests.tui.driving import opened
from tests.tui.recorded import NOW

pytestmark = pytest.mark.usefixtures("still")
# The run's id, its model, and its last training and validation loss.
SWEEP = [("aaaa", "0.5B", 0.2, 2.5), ("bbbb", "1.5B", 0.9, 1.5), ("cccc", "3B", math.nan, 0.5)]


class Agent:
    """Has a log for each run."""

    def __init__(self, logs):
        self.logs = logs

    async def stream(self, function, project, folder, offset, *_):
        assert function is logfile.read
        yield self.logs.get(folder, b"")[offset:], True

    async def call(self, function, project, folders, *_):
        assert function is log_tails.tails
        return [(self.logs.get(folder, b""), False) for folder in folders]


def swept():
    known, logs = [], {}
    for number, (end, size, loss, val_loss) in enumerate(SWEEP):
        settings = {
            "model_name_or_path": f"Qwen/Qwen2.5-Instruct-{size}",
            "per_device_train_batch_size": str(2**number),
        }
        label = Label(sweep="sweep-20270115-074800-ffff", settings={**settings, "learning_rate": f"{number + 1}e-4"})
        own = recorded.records("succeeded", f"20270115-074800-{end}", began=NOW - 720 + number)
        known += [dataclasses.replace(record, label=label) for record in own]
        lines = []
        for step in range(1, 101):
            lines.append((step, 0, f"step {step}/100 loss {loss + 1 / step - 0.01:.3f} acc {number / 10}"))
            lines += [(step, 0, f"val_loss={val_loss + 1 - step / 100:.3f}")] * (step % 20 == 0)
        logs[own[0].folder] = recorded.stored(lines)
    cluster = recorded.RecordedCluster(known=known)
    cluster.agent = lambda name: Agent(logs)
    return cluster, logs


def order(screen):
    return [line.partition("━━ ")[2][:4] for line in screen.text.splitlines() if "━━ " in line]


async def test_a_sweep_is_ranked_by_validation_loss_until_another_figure_is_chosen():
    cluster, _ = swept()
    async with opened(cluster=cluster, size=(80, 24)) as screen:
        await screen.press("h")
        await screen.shows("val 1.5", "✗ diverged")
        await screen.press("enter")
        await screen.shows("…1.5B, 2, 2e-4")
        assert "✓" not in screen.row("…3B")
        await screen.press("C")
        await screen.shows("─ val_loss", "per_device_train_batch_size=4", "learning_rate=3e-4", "…0.5B", "⠉")
        assert order(screen) == ["bbbb", "aaaa", "cccc"] and "✗ diverged" in screen.row("cccc")
        await screen.press("M", "down", "enter", "~")
        await screen.shows("─ Loss · smoothed")
        assert order(screen) == ["aaaa", "bbbb", "cccc"] and "NaN" in screen.row("cccc")
        await screen.press("escape", "j", "v")
        await screen.shows("─ Loss 0.2 · by step · smoothed")
        await screen.press("M", "enter")
        await screen.shows("─ val_loss 2.5", "─ loss")


async def test_compare_follows_runs_that_train():
    cluster, logs = swept()
    training = [
        dataclasses.replace(each, label=cluster.known[0].label) for each in recorded.records(run=cluster.known[0].run)
    ]
    cluster.known[:3] = training
    async with opened(cluster=cluster, size=(80, 24)) as screen:
        await screen.press("h", "C")
        await screen.shows("● running", "2.5")
        logs[training[0].folder] += recorded.stored([(200, 0, "step 200/200 loss 0.1 val_loss=0.25")])
        cluster.change(known=[dataclasses.replace(each, updated=NOW) for each in cluster.known])
        await screen.until(lambda: order(screen)[0] == "aaaa")
        await screen.shows("0.25  ● running", " 200 │")


async def test_the_main_view_moves_on_to_a_run_that_trains():
    second = recorded.records(run="20270115-074900-ffff", job="second", began=NOW - 600)
    cluster = recorded.RecordedCluster(known=[*recorded.records(), *second], printed=recorded.logs())
    async with opened(cluster=cluster, size=(80, 24)) as screen:
        await screen.shows("─ second")
        await screen.press("]")
        await screen.shows("─ finetune")
        cluster.change(known=[*recorded.records("succeeded"), *second])
        await screen.shows("─ second")


async def test_another_projects_run_is_named_where_it_holds_a_gpu_or_a_node():
    def held(name, *gpus):
        state = recorded.node(name)
        holder = Holder("thesis", "sft", "20270115-070000-9f9f", gpus)
        return dataclasses.replace(state, sample=dataclasses.replace(state.sample, holders=(holder,)))

    cluster = recorded.RecordedCluster([held("desktop", "GPU-0"), held("laptop", "GPU-9"), held("nas")])
    async with opened(cluster=cluster, size=(80, 24)) as screen:
        await screen.shows("thesis")
        assert ["thesis: sft 9f9f" in screen.row(name) for name in cluster.nodes] == [True, False, True]


def test_a_spike_neither_decides_the_scale_nor_survives_smoothing():
    curve = Curve([(step, 1000 if step == 50 else 2 - step / 100) for step in range(101)])

    def top(*series):
        return plotted(Chart("", series), 60, 10)[0][0][0].strip()

    assert top(series_of(curve)) == "↑2" and float(top(series_of(curve, smooth=True))) <= 2
    exploded = Curve([(step, 1e6 + step) for step in range(101)])
    assert top(series_of(curve), series_of(exploded)) == "↑2"
    assert top(series_of(Curve([(step, 1 + 9 / (step + 1) ** 0.5) for step in range(101)]))) == "10"
