"""`rankdeck setup` on test hosts, which have no route out."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from rankdeck.runner.agent.base.processes import send
from tests.lab import wait_until
from tests.wheels import make_wheel

ENVIRONMENT = ".local/share/rankdeck/envs/project"
BUILDS = ".local/share/rankdeck/builds/project"
OFFLINE = ("setup", "--wheels", "../wheels")


def prepare(lab, nodes=None, files=None, uv=True):
    """Returns the folder of wheels. uv is much quicker than pip, so most tests give it to the hosts."""
    nodes = nodes or "".join(f"[nodes.{host.name}]\n" for host in lab.hosts)
    config = f'{nodes}[jobs.train]\ncommand = "train.py"\n'
    lab.project({"cluster.toml": config, "train.py": "", **(files or {"requirements.txt": "tiny\n"})})
    wheels = lab.operator.home / "wheels"
    make_wheel(wheels, "torch", "2.13.0+cpu")
    make_wheel(wheels, "tiny", "1.0")
    for host in lab.hosts if uv else ():
        give(host, find_uv_bin())
    return wheels


def give(host, program):
    path = host.write(f".local/bin/{Path(program).name}", "")
    path.unlink()
    try:
        os.link(program, path)
    except OSError:
        shutil.copy(program, path)


def succeed(lab, *argv):
    done = lab.rankdeck(*argv, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def states(done):
    return {line.split()[0]: line.split("  ", 1)[1].strip().split("  ")[0] for line in done.stdout.splitlines()[1:]}


def version(host, package):
    code = f"import {package}; print({package}.__version__)"
    return host.run(f"{ENVIRONMENT}/bin/python", "-c", code).stdout.strip()


def builds(host):
    return sorted(path.name for path in (host.home / BUILDS).glob("build-*"))


def test_builds_with_uv_or_a_python_without_pip_and_is_idempotent(make_lab):
    lab = make_lab(2)
    prepare(lab, uv=False)
    give(lab["n1"], find_uv_bin())
    # As on Debian without python3-venv.
    for folder in Path("/usr/lib").glob("python3*/ensurepip"):
        lab["n2"].root("mount", "-t", "tmpfs", "none", folder)

    planned = succeed(lab, *OFFLINE, "--dry-run")
    assert "n1: would build with uv" in planned.stdout and "n2: would build with venv" in planned.stdout
    assert "pip gets: tiny, torch" in planned.stdout
    assert not any((host.home / ".local/share/rankdeck").exists() for host in lab.hosts)

    first = succeed(lab, *OFFLINE)
    assert states(first) == {"n1": "built", "n2": "built"}
    assert "same versions" in first.stderr
    assert [(version(h, "torch"), version(h, "tiny")) for h in lab.hosts] == [("2.13.0+cpu", "1.0")] * 2
    assert all(ENVIRONMENT in host.run(f"{ENVIRONMENT}/bin/pip", "--version").stdout for host in lab.hosts)

    before = [builds(host) for host in lab.hosts]
    assert states(succeed(lab, "setup")) == {"n1": "up to date", "n2": "up to date"}
    assert [builds(host) for host in lab.hosts] == before


BACKEND = """
import shutil
import torch

def build_wheel(folder, config_settings=None, metadata_directory=None):
    shutil.copy("{0}-1.0-py3-none-any.whl", folder)
    return "{0}-1.0-py3-none-any.whl"
"""


@pytest.mark.parametrize(
    ("name", "uv"), [("unheard_of", True), ("mmcv", True), pytest.param("unheard_of", False, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_a_package_that_imports_torch_as_it_builds(make_lab, name, uv):
    lab = make_lab(1)
    files = {
        "requirements.txt": f"--no-index\n-f index\n./{name}\ntiny\n",
        f"{name}/pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        f"{name}/backend.py": BACKEND.format(name),
    }
    project = lab.project({})
    index = shutil.move(prepare(lab, files=files, uv=uv), project / "index")
    make_wheel(project / name, name, "1.0")
    for tool in ("setuptools", "wheel", "packaging", "ninja", "psutil"):
        make_wheel(Path(index), tool, "99")
    done = succeed(lab, "setup", "--torch-index", "file:///none")
    assert ("installing torch first" in done.stderr) == (name == "unheard_of")
    assert (version(lab["n1"], name), version(lab["n1"], "tiny")) == ("1.0", "1.0")


@pytest.mark.slow
def test_one_failure_undoes_nothing_and_a_later_node_gets_the_same_versions(make_lab):
    lab = make_lab(2)
    wheels = prepare(lab)
    obstacle = lab["n2"].write(f"{ENVIRONMENT}/mine.txt", "mine")

    done = lab.rankdeck(*OFFLINE)
    assert (done.returncode, states(done)) == (1, {"n1": "built", "n2": "failed"})
    assert "is not rankdeck's" in done.stderr and obstacle.read_text() == "mine"

    shutil.rmtree(obstacle.parent)
    make_wheel(wheels, "tiny", "2.0")
    assert states(succeed(lab, *OFFLINE, "--nodes", "n2")) == {"n2": "built"}
    assert version(lab["n2"], "tiny") == "1.0"


@pytest.mark.slow
def test_an_environment_in_use_is_not_replaced_and_a_failed_build_changes_nothing(make_lab):
    lab = make_lab(1)
    wheels, host = prepare(lab), lab["n1"]
    succeed(lab, *OFFLINE)
    lab.project({"requirements.txt": "tiny==2.0\n"})

    failed = lab.rankdeck(*OFFLINE)
    assert failed.returncode == 1 and "must hold a wheel" in failed.stderr
    assert (version(host, "tiny"), len(builds(host))) == ("1.0", 1)

    make_wheel(wheels, "tiny", "2.0")
    late_import = "input(); import tiny; print(tiny.__version__)"
    user = host.popen(f"/home/ops/{ENVIRONMENT}/bin/python", "-c", late_import, stdin=subprocess.PIPE)
    refused = lab.rankdeck(*OFFLINE)
    assert refused.returncode == 1 and "is using the old one" in refused.stderr
    assert user.communicate("\n")[0] == "1.0\n"

    switched = succeed(lab, *OFFLINE)
    assert "installing" not in switched.stderr
    assert (version(host, "tiny"), len(builds(host))) == ("2.0", 1)


def test_an_interrupted_build_is_never_used_and_the_next_setup_mends_it(make_lab):
    lab = make_lab(1)
    wheels, host = prepare(lab), lab["n1"]
    stall = "import os, time\nif not os.path.exists('/tmp/once'):\n    open('/tmp/once', 'w')\n    time.sleep(300)\n"
    make_wheel(wheels, "torch", "2.13.0+cpu", code=stall)
    process = lab.rankdeck_process(*OFFLINE)
    wait_until(host.inside("/tmp/once").exists, what="the import of torch")
    send(host.processes(), signal.SIGKILL)
    process.communicate()

    assert builds(host) and not os.path.lexists(host.home / ENVIRONMENT)
    assert states(succeed(lab, *OFFLINE)) == {"n1": "built"}
    assert len(builds(host)) == 1


def test_own_pythons_and_containers_are_left_alone(make_lab):
    lab = make_lab(1)
    own = f'[nodes.own]\nhost = "n1"\npython = "{lab.python}"\n'
    prepare(lab, f'{own}[nodes.boxed]\nhost = "n1"\ncontainer = "image"\n')
    done = succeed(lab, "setup")
    assert states(done) == {"own": "skipped", "boxed": "skipped"}
    assert "keeps its own Python" in done.stdout and "container" in done.stdout
    assert not (lab["n1"].home / ".local/share/rankdeck").exists()


def test_the_build_for_mixed_gpus_comes_from_its_index(make_lab):
    lab = make_lab(2)
    lab["n1"].gpus("desktop")
    lab["n2"].gpus("laptop")
    index = f"http://{lab.operator.address}:8000"
    prepare(lab, files={"requirements.txt": f"--index-url {index}/simple\ntiny\n"})
    served = lab.operator.home / "served"
    make_wheel(served / "simple/tiny", "tiny", "1.0")
    make_wheel(served / "simple/torch", "torch", "2.14.1")
    for flavour in ("cpu", "cu126", "cu128", "cu130"):
        make_wheel(served / flavour / "torch", "torch", f"2.11.0+{flavour}")
    server = lab.operator.popen(sys.executable, "-u", "-m", "http.server", "-b", lab.operator.address, "-d", "served")
    assert "Serving" in server.stdout.readline()

    assert lab.rankdeck("setup", "--torch-index", f"{index}x").returncode == 2
    succeed(lab, "setup", "--torch-index", index)
    assert [version(host, "torch") for host in lab.hosts] == ["2.11.0+cu128"] * 2


@pytest.mark.slow
def test_a_damaged_environment_is_built_again_with_the_nodes_own_pip(make_lab):
    lab = make_lab(1)
    host = lab["n1"]
    prepare(lab, '[nodes.a]\nhost = "n1"\n[nodes.b]\nhost = "n1"\n', uv=False)
    assert states(succeed(lab, *OFFLINE)) == {"a": "built", "b": "built"}
    host.run(f"{ENVIRONMENT}/bin/python", "-m", "pip", "uninstall", "--yes", "tiny")
    succeed(lab, *OFFLINE)
    assert (version(host, "tiny"), len(builds(host))) == ("1.0", 1)


@pytest.mark.slow
def test_a_path_in_the_requirements_is_found_in_the_synced_project(make_lab, tmp_path):
    lab = make_lab(1)
    wheel = make_wheel(tmp_path, "vendored", "3.0")
    prepare(lab, files={"requirements.txt": f"./vendor/{wheel.name}\n", f"vendor/{wheel.name}": wheel.read_bytes()})
    succeed(lab, *OFFLINE)
    assert version(lab["n1"], "vendored") == "3.0"


@pytest.mark.slow
def test_a_copy_of_wheels_goes_on_where_it_stopped(make_lab):
    lab = make_lab(1)
    wheels, host = prepare(lab), lab["n1"]
    whole = make_wheel(wheels, "tiny", "1.0", padding=40 << 20).stat().st_size
    host.rate("50mbit")
    process = lab.rankdeck_process(*OFFLINE)
    content = host.home / BUILDS / "wheelhouse/.rankdeck/objects"
    part = wait_until(lambda: next((p for p in content.glob("*") if p.stat().st_size > 1 << 20), None))
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[0]
    assert part.stat().st_size < whole
    host.rate(None)
    assert "carrying on after" in succeed(lab, *OFFLINE).stderr
    assert version(host, "tiny") == "1.0"

    (wheels / "tiny-1.0-py3-none-any.whl").unlink()
    make_wheel(wheels, "tiny", "0.9")
    succeed(lab, *OFFLINE, "--rebuild")
    assert version(host, "tiny") == "0.9"


def test_a_full_disk_is_found_first_and_the_advice_moves_the_environments(make_lab):
    lab = make_lab(1)
    wheels, host = prepare(lab), lab["n1"]
    make_wheel(wheels, "tiny", "1.0", padding=1 << 20)
    host.write(".local/share/placeholder", "")
    host.root("mount", "-t", "tmpfs", "-o", "size=1m,mode=777", "none", "/home/ops/.local/share")
    for flags in (("--dry-run",), ()):
        refused = lab.rankdeck(*OFFLINE, *flags)
        assert refused.returncode == 1 and "needs about 2.0 MiB" in refused.stderr

    advice = next(line for line in refused.stderr.splitlines() if "ln -s" in line)
    host.run("sh", "-c", advice.replace("/BIG/DISK", "/home/ops"))
    succeed(lab, *OFFLINE)
    assert version(host, "tiny") == "1.0" and list(host.home.glob("rankdeck/builds/project/build-*"))


@pytest.mark.slow
def test_a_run_keeps_its_environment_until_it_ends(make_lab):
    lab = make_lab(1)
    config = '[nodes.n1]\n[jobs.train]\ncommand = "train.py"\nlauncher = "env"\n'
    wheels = prepare(lab)
    lab.project({"cluster.toml": config, "train.py": "import time, tiny\ntime.sleep(300)\n"})
    succeed(lab, *OFFLINE)
    run = succeed(lab, "run", "--detach").stdout.strip()
    make_wheel(wheels, "tiny", "2.0")

    assert f"run {run} is using the old one" in lab.rankdeck(*OFFLINE, "--rebuild").stderr
    assert version(lab["n1"], "tiny") == "1.0"
    succeed(lab, "stop", "--now")
    succeed(lab, *OFFLINE)
    assert version(lab["n1"], "tiny") == "2.0"
