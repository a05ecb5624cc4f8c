"""A script cannot tell the shim from plain Python."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import atexit, multiprocessing, os, pickle, sys, threading

class Mine: ...

def child(): print("child", __name__)

if __name__ == "__main__":
    print(sys.argv, sys.path[0], __file__, __package__, getattr(__spec__, "name", None), threading.active_count())
    atexit.register(lambda: print("pickled", len(pickle.dumps(Mine()))))
    worker = multiprocessing.get_context("spawn").Process(target=child)
    worker.start(), worker.join()
    print(repr(sys.stdin.read()))
    raise ValueError("the end")
"""


@pytest.mark.parametrize("command", [["sub/script.py", "-m", ""], ["-m", "sub.script", "x"]])
def test_output_and_traceback_are_those_of_plain_python(tmp_path, command):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/script.py").write_text(SCRIPT)
    job = {"command": command, "launcher": "env"}
    keys = "\n".join(f"{key} = {json.dumps(value)}" for key, value in job.items())
    (tmp_path / "cluster.toml").write_text(f'[nodes.a]\nlocal = true\npython = "{sys.executable}"\n[jobs.t]\n{keys}')
    options = {"cwd": tmp_path, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    plain = subprocess.run([sys.executable, "-u", *command], stderr=subprocess.STDOUT, **options)
    shimmed = subprocess.run([sys.executable, "-m", "rankdeck.tui", "run"], **options)
    expected = [line for line in plain.stdout.splitlines() if "runpy" not in line and "_run_code" not in line]
    expected = [line for line in expected if "exec(code" not in line]
    assert [line.removeprefix("a 0 | ") for line in shimmed.stdout.splitlines()] == expected
    assert shimmed.returncode == plain.returncode == 1
