"""The step clock, in a Python that imports torch only after the clock has started."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import sys
from rankdeck.runner.rank.hooks.steps import clock

finders = list(sys.meta_path)
clock.start(sys.argv[1])
assert "torch" not in sys.modules
import torch
assert not [finder for finder in sys.meta_path if "rankdeck.runner" in type(finder).__module__]

class Wrapping(torch.optim.SGD):
    def step(self):
        super().step()

weight = torch.ones(2, requires_grad=True)
weight.grad = torch.ones(2)
torch.optim.SGD([weight])
optimizers = [Wrapping([weight]), torch.optim.Adam([weight])]
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
model = torch.nn.Linear(1, 1)
get_optimizer_state_dict(model, loaded_into := torch.optim.Adam(model.parameters()))
assert loaded_into.state and not clock.count, "the step that only makes room for a checkpoint is none"
for _ in range(7):
    for optimizer in optimizers:
        optimizer.step()
"""


@pytest.mark.torch
def test_optimizers_that_step_together_count_once_and_the_last_steps_are_told_at_exit(tmp_path):
    (events := tmp_path / "events").touch()
    subprocess.run([sys.executable, "-c", f"import os; os.O_WRONLY |= os.O_APPEND\n{SCRIPT}", events], check=True)
    told = [json.loads(line) for line in events.read_text().splitlines() if line]
    assert told[0]["count"] == 1 and told[-1]["count"] == 7
    assert sum(len(event["dates"]) for event in told) == 7 and not told[0]["restored"]
