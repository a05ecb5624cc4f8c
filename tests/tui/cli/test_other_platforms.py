"""The operator at a Mac, by a stand-in, and on native Windows."""

import os
import pty
import select
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

AS_MACOS = Path(__file__).with_name("as_macos.py")


def psutil_wheel(folder):
    """The installed psutil as a wheel, which stands in for the package index."""
    name, package = f"psutil-{psutil.__version__}", Path(psutil.__file__).parent
    with zipfile.ZipFile(folder / f"{name}-cp36-abi3-manylinux2014_{os.uname().machine}.whl", "w") as wheel:
        for path in [*package.glob("*.py"), *package.glob("*.so")]:
            wheel.write(path, f"psutil/{path.name}")
        metadata = f"Metadata-Version: 2.1\nName: psutil\nVersion: {psutil.__version__}\n"
        wheel.writestr(f"{name}.dist-info/METADATA", metadata)
        wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
        wheel.writestr(f"{name}.dist-info/RECORD", "")


@pytest.fixture
def mac(make_lab):
    """A lab, and the start of a command line and the options that run rankdeck on its operator as on macOS."""
    lab = make_lab(2)
    lab.operator.write("as_macos.py", AS_MACOS.read_text())
    psutil_wheel(lab.operator.home)
    nodes = f'[defaults]\npython = "{lab.python}"\n[nodes.n1]\n[nodes.n2]\n'
    job = '[jobs.train]\ncommand = "train.py"\nlauncher = "env"\n'
    script = "import os\nos.makedirs('out', exist_ok=True)\nopen('out/result', 'w').write('done')\nprint('trained')\n"
    lab.project({"cluster.toml": nodes + job, "train.py": script, "data.bin": os.urandom(1 << 20).hex()})
    options = {"cwd": "/home/ops/project", "env": {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/home/ops"}}
    return lab, (lab.operator_python, "/home/ops/as_macos.py"), options


def test_a_mac_syncs_runs_and_pulls(mac):
    lab, rankdeck, options = mac
    assert "trained" in lab.operator.run(*rankdeck, "run", check=True, **options).stdout
    assert list(lab["n1"].home.glob(".cache/rankdeck/psutil-*/psutil")), "the node has no psutil of its own"
    lab.operator.run(*rankdeck, "pull", "out", check=True, **options)
    assert [path.read_text() for path in (lab.operator.home / "project").rglob("result")][:1] == ["done"]


@pytest.mark.slow
def test_a_mac_asks_on_its_terminal_and_opens_the_screen(mac):
    lab, rankdeck, options = mac
    lab.operator.write(".ssh/known_hosts", f"{lab['n2'].address} {lab['n2'].host_key}\n")
    for words, dialogue in ((["status"], [(b"Trust it?", b"y\n"), (b"online", b"")]), ([], [(b"2/2", b"q")])):
        ours, theirs = pty.openpty()
        command = ("setsid", "--ctty", "--wait", *rankdeck, *words)
        with lab.operator.popen(*command, stdin=theirs, stdout=theirs, **options) as process:
            try:
                shown = b""
                for awaited, typed in dialogue:
                    while awaited not in shown:
                        assert select.select([ours], [], [], 60)[0] and b"Traceback" not in shown, shown
                        shown += os.read(ours, 1 << 16)
                    os.write(ours, typed)
                while process.poll() is None:
                    if select.select([ours], [], [], 0.1)[0]:
                        os.read(ours, 1 << 16)
            finally:
                os.close(ours)
                os.close(theirs)
        assert process.returncode == 0


@pytest.mark.parametrize("words", [["demo"], ["status"], ["init", "local"]], ids=" ".join)
def test_a_mac_is_refused_as_a_node(tmp_path, words):
    result = subprocess.run([sys.executable, AS_MACOS, *words], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "Linux and WSL2" in result.stderr + result.stdout) == (1, True), result.stderr
    assert "Traceback" not in result.stderr and not list(tmp_path.iterdir())


def test_native_windows_is_sent_to_wsl2_before_any_import_fails():
    script = """
import runpy, sys, typer
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "termios", "pwd", "grp", "resource", "pty", "tty"]))
runpy.run_module("rankdeck.tui")
"""
    result = subprocess.run([sys.executable, "-c", script, "status"], capture_output=True, text=True)
    assert (result.returncode, "run it inside WSL2" in result.stderr) == (1, True), result.stderr
