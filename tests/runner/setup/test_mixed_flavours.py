"""`rankdeck setup` on a GTX 1080 beside an RTX 5070 Ti, with the stand-in for NVML and made-up wheels."""

import pytest

from tests.runner.setup.test_on_hosts import OFFLINE, prepare, states, succeed, version
from tests.wheels import make_wheel


@pytest.mark.slow
def test_pascal_and_blackwell_each_get_their_flavour_of_one_release(make_lab):
    lab = make_lab(2)
    lab["n1"].gpus("desktop")
    lab["n2"].gpus("pascal")
    wheels = prepare(lab)
    for flavour, cublas in (("cu126", "12.6"), ("cu128", "12.8")):
        make_wheel(wheels, "nvidia_cublas_cu12", cublas)
        make_wheel(wheels, "torch", f"2.11.0+{flavour}", requires=[f"nvidia-cublas-cu12=={cublas}"])
    done = succeed(lab, *OFFLINE)
    assert "torch 2.11.0+cu128 on n1 and 2.11.0+cu126 on n2" in done.stdout + done.stderr
    assert [version(host, "torch") for host in lab.hosts] == ["2.11.0+cu128", "2.11.0+cu126"]
    assert states(succeed(lab, *OFFLINE)) == {"n1": "up to date", "n2": "up to date"}
