"""Extras for torch, and packages that pin it. The real uv resolves made-up wheels in a folder."""

import pytest

from rankdeck.runner.agent.model.readings import Driver, Gpu
from rankdeck.runner.config import parse_config
from rankdeck.runner.doctor.torch_choice import Hardware, parse_pin
from rankdeck.runner.errors import RankdeckError
from rankdeck.runner.setup.chooser import TorchChooser
from rankdeck.runner.setup.needs import find_needs
from tests.wheels import make_wheel

PLAIN = Hardware("plain")
RTX_5070 = Hardware("new", (Gpu(0, name="RTX 5070", capability=(12, 0)),), Driver(cuda=(12, 8)))
GTX_1080 = Hardware("old", (Gpu(0, name="GTX 1080", capability=(6, 1)),), Driver(cuda=(12, 6)))
PACKAGES = {
    "loose 1": ["torch>=2"],
    "kernels 1": ["torch>=1"],
    "kernels 2": ["torch==2.3.0"],
    "kernels 3": ["torch==2.9.1; platform_machine == 'x86_64'"],
    "engine 1": ["kernels==3"],
    "capped 1": ["torch>=2.4,<2.12"],
    "lower 1": ["torch<2.9"],
    "eager 1": ["torch==2.9.1"],
    "eager 2": ["torch==2.14.1"],
}


@pytest.fixture
def choose(tmp_path):
    for package, requires in PACKAGES.items():
        make_wheel(tmp_path / "index", *package.split(), requires=requires)
    for version in ("2.3.0", "2.8.0", "2.9.1", "2.11.0", "2.13.0", "2.14.1"):
        make_wheel(tmp_path / "index", "torch", version)
    (tmp_path / "index/source_only-1.tar.gz").write_bytes(b"")
    (tmp_path / "uv.toml").write_text('no-index = true\nfind-links = ["index"]\n')

    def run(name, text, machine=PLAIN, torch=None):
        (tmp_path / name).write_text(text)
        config = parse_config('[nodes.a]\n[jobs.x]\ncommand = "t.py"\n', tmp_path / "cluster.toml")
        chooser = TorchChooser([machine], override=torch and parse_pin(torch))
        needs, builds = chooser.as_packages_demand(
            *chooser.among(find_needs(config, override=chooser.override)), tmp_path, {}
        )
        return needs, str(builds[machine.node])

    return run


@pytest.mark.parametrize(
    ("lines", "machine", "build", "said"),
    [
        ("loose", PLAIN, "2.13.0+cpu", ""),
        ("torch\nloose\nkernels==2", PLAIN, "2.3.0+cpu", "kernels needs torch==2.3.0"),
        ("torch\nkernels", PLAIN, "2.9.1+cpu", "kernels needs torch==2.9.1"),
        ("engine\nsource-only\nunheard-of", RTX_5070, "2.9.1+cu128", "kernels needs"),
        ("torch<2.9\nkernels", PLAIN, "2.3.0+cpu", "kernels needs"),
        ("capped\nlower", PLAIN, "2.8.0+cpu", "needs torch"),
        ("eager", PLAIN, "2.14.1+cpu", "eager needs"),
        ("eager", RTX_5070, "2.9.1+cu128", "eager needs"),
        ("kernels==2\nengine", PLAIN, "2.13.0+cpu", "did not say"),
    ],
)
def test_a_package_that_pins_torch_chooses_the_build(choose, lines, machine, build, said):
    needs, chosen = choose("requirements.txt", lines, machine)
    assert chosen == build
    assert said in "".join(needs.notes) and bool(said) == bool(needs.notes)


def test_a_packages_pin_that_the_gpu_cannot_use_is_refused_by_name(choose):
    with pytest.raises(RankdeckError, match=r"(?s)torch==2\.3\.0 \(as kernels needs\).*RTX 5070"):
        choose("requirements.txt", "kernels==2", RTX_5070)


EXTRAS = """[project]
name = "poems"
[project.optional-dependencies]
cpu = ["torch", "for-cpu"]
torch-cu126 = ["torch>=2.6", "for-126"]
cuda128 = ["torch>=2.7", "for-128"]
gpu = ["bitsandbytes"]
"""


@pytest.mark.parametrize(
    ("machine", "torch", "build", "package"),
    [
        (PLAIN, None, "2.13.0+cpu", "for-cpu"),
        (RTX_5070, None, "2.11.0+cu128", "for-128"),
        (GTX_1080, None, "2.13.0+cu126", "for-126"),
        (RTX_5070, "cpu", "2.13.0+cpu", "for-cpu"),
        (PLAIN, "cu126", "2.13.0+cu126", "for-126"),
    ],
)
def test_the_gpus_pick_the_extra_for_torch(choose, machine, torch, build, package):
    needs, chosen = choose("pyproject.toml", EXTRAS, machine, torch)
    assert (chosen, needs.listing.requirements) == (build, ["torch", package])


def test_gpus_that_no_extra_suits_do_not_get_the_cpus(choose):
    with pytest.raises(RankdeckError, match="no kernels for its RTX 5070"):
        choose("pyproject.toml", EXTRAS.replace("cuda128", "other"), RTX_5070)
