"""Setup with real torch and real conda packages. They are fetched here, as test hosts have no route out."""

import json
import os
import shutil
import subprocess

import pytest

from tests.wheels import download_wheels, make_wheel

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def test_init_setup_and_run_on_bare_hosts(make_lab):
    lab = make_lab(2)
    download_wheels(lab.operator.home / "wheels")
    project = lab.project({"notes.txt": ""})
    commands = [
        ("init", "n1", "n2"),
        ("setup", "--wheels", "../wheels"),
        ("run", "--", "--max-steps", "5", "--width", "4"),
    ]
    for argv in commands:
        done = lab.rankdeck(*argv, timeout=1200)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "python" not in (project / "cluster.toml").read_text()
    assert all(list(host.home.glob("rankdeck/project/output/**/metrics.jsonl")) for host in lab.hosts)


def make_channel(folder, scratch, *specs):
    """A conda channel in a folder, with `specs` and all that they need."""
    env = {**os.environ, "CONDA_PKGS_DIRS": str(scratch / "pkgs"), "HOME": str(scratch)}
    create = ["micromamba", "create", "--yes", "--prefix", scratch / "env", "--channel", "conda-forge", *specs]
    subprocess.run(create, env=env, check=True, capture_output=True)
    indexes = {}
    for path in (scratch / "env/conda-meta").glob("*.json"):
        record = json.loads(path.read_text())
        (folder / record["subdir"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(next((scratch / "pkgs").rglob(record["fn"])), folder / record["subdir"])
        keys = ("name", "version", "build", "build_number", "depends", "subdir", "noarch", "sha256", "size")
        kind = "packages.conda" if record["fn"].endswith(".conda") else "packages"
        index = indexes.setdefault(record["subdir"], {"packages": {}, "packages.conda": {}})
        index[kind][record["fn"]] = {key: record[key] for key in keys if key in record}
    for subdir, index in indexes.items():
        (folder / subdir / "repodata.json").write_text(json.dumps({"info": {"subdir": subdir}, **index}))


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_a_conda_file(make_lab, tmp_path):
    lab = make_lab(1)
    host = lab["n1"]
    make_channel(host.home / "channel", tmp_path, "python=3.12", "pip", "six")
    shutil.copy(shutil.which("micromamba"), host.write(".local/bin/micromamba", "", 0o755))
    for name, version in (("torch", "2.13.0+cpu"), ("tiny", "1.0")):
        make_wheel(lab.operator.home / "wheels", name, version)
    environment = {
        "channels": ["file:///home/ops/channel", "nodefaults"],
        "dependencies": ["python=3.12", "six", "pytorch", "cpuonly", {"pip": ["tiny"]}],
    }
    config = '[nodes.n1]\n[jobs.train]\ncommand = "train.py"\n'
    lab.project({"cluster.toml": config, "environment.yml": json.dumps(environment)})

    for state in ("built", "up to date"):
        done = lab.rankdeck("setup", "--wheels", "../wheels", timeout=600)
        assert done.returncode == 0 and state in done.stdout, done.stdout + done.stderr
    check = "import six, sys, tiny, torch; print(sys.version_info[1], torch.__version__)"
    assert host.run(".local/share/rankdeck/envs/project/bin/python", "-c", check).stdout == "12 2.13.0+cpu\n"
