from unittest.mock import Mock

import pytest

from rankdeck.runner.agent.keeper.losses import LossWatch


@pytest.mark.parametrize(
    ("line", "is_reported"),
    [
        ("iter 10: loss nan, time 3ms", True),
        ("train/loss=inf", True),
        ("{'loss': '0', 'grad_norm': 'nan', 'epoch': '1'}", True),
        ("Loss: tensor(nan, grad_fn=<MseLoss>)", True),
        ("{'loss': 0.5, 'grad_norm': nan}", False),
        ("loss 1.5, best loss inf, best_loss=inf, val loss nan", False),
        ("loss info: none", False),
    ],
)
def test_a_loss_that_stays_nan_is_reported_until_it_is_finite_again(line, is_reported):
    watch = LossWatch(context := Mock())
    for _ in range(2):
        watch.read(f"{line}\n".encode())
    assert not context.notify.called
    watch.read(f"{line}\n".encode())
    assert context.notify.called == is_reported
    context.retract.reset_mock()
    watch.read(b"loss 0.3\n")
    assert context.retract.called or not is_reported
