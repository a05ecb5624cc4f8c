"""Installed outside the checkout, rankdeck is whole and runs a job."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
@pytest.mark.torch
def test_it_installs_and_runs_a_job(tmp_path, source):
    clone, venv, project = tmp_path / "clone", tmp_path / "venv", tmp_path / "project"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
        target = next(tmp_path.glob("*.whl"))
    else:
        run(
            "sh",
            "-c",
            "git init -q && git add . && git -c user.name=t -c user.email=t@localhost commit -qm t",
            cwd=clone,
        )
        target = f"git+{clone.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    packages = next(venv.glob("lib/*/site-packages"))
    run(*pip, "--python", venv / "bin/python", "install", "--no-deps", target)
    assert sorted(path.name for path in packages.iterdir() if path.suffix != ".dist-info") == ["rankdeck"]
    for folder in ("runner", "tui"):
        written = {path.relative_to(clone) for path in (clone / folder).rglob("*") if path.is_file()}
        assert not [path for path in written if not (packages / "rankdeck" / path).exists()]
    shutil.rmtree(clone)
    # The dependencies are borrowed. A folder named in a .pth file does not bring the editable install with it.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    project.mkdir()
    (project / "cluster.toml").write_text('[nodes.a]\nlocal = true\n[jobs.t]\ncommand = "t.py"')
    (project / "t.py").write_text("import os; print('rank', os.environ['RANK'])")
    assert run(venv / "bin/rankdeck", "run", cwd=project) == "a 0 | rank 0\n"
