"""`rankdeck exec` over SSH."""

import json
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.jobs.execute import Lines
from tests.lab import Lab, wait_until


@pytest.fixture(scope="module")
def hosts(needs_lab):
    with Lab(3) as lab:
        nodes = f'[defaults]\npython = "{lab.python}"\n[nodes.n1]\n[nodes.n2]\n[nodes.n3]\n'
        job = '[jobs.j]\ncommand = "x.py"\nnodes = ["n2"]\nenv = { A = "a b" }\npass_env = ["HF_TOKEN"]\n'
        lab.project({"cluster.toml": nodes + job, "no-job.toml": nodes + '[nodes.off]\nhost = "n3:2222"\n'})
        yield lab


def test_equal_outputs_are_folded_and_failures_named(hosts):
    line = "printf '\\033[31mred\\377\\n1%%\\r99%%'; test $(hostname) != n2"
    result = hosts.rankdeck("exec", "-c", "no-job.toml", "--", line)
    assert result.returncode == 1
    assert result.stdout == "== n1, n3\nred\ufffd\n99%\n== n2 (exit 1)\nred\ufffd\n99%\n== off (failed)\n"
    assert "off is unreachable" in result.stderr
    assert "failed on n2 (exit 1)" in result.stderr


def test_arguments_folder_and_environment_are_the_jobs(hosts):
    words = ["", "a b", "$$", "${x}", "'\"", "--nodes", "--", "*", "\n", "\udcff"]
    script = (
        "import json, os, psutil, sys;"
        "argv = [word for each in psutil.process_iter(['cmdline']) for word in each.info['cmdline'] or ()];"
        "secret = os.environ['HF_TOKEN'];"
        "print(json.dumps([sys.executable, os.getcwd(), os.environ['A'], secret, secret in str(argv), sys.argv[1:]]))"
    )
    command = ["exec", "--job", "j", "--", "python", "-c", script, *words]
    result = hosts.rankdeck(*command, env={"HF_TOKEN": "hf_123"}, check=True)
    assert json.loads(result.stdout) == [hosts.python, "/home/ops/rankdeck/project", "a b", "hf_123", False, words]


def test_long_outputs_arrive_whole(hosts):
    result = hosts.rankdeck("exec", "--", "seq", "200000", check=True)
    assert result.stdout.split("\n") == ["== n1, n2, n3", *map(str, range(1, 200_001)), ""]


def test_mistakes_are_explained(hosts):
    result = hosts.rankdeck("exec", "--nodes", "n1", "--", "no-such-program")
    assert (result.returncode, "n1: No such file or directory: no-such-program" in result.stderr) == (1, True)
    result = hosts.rankdeck("exec")
    assert (result.returncode, "no command" in result.stderr) == (2, True)


def test_ctrl_c_ends_the_commands(hosts):
    def sleepers():
        return [each for host in hosts.hosts for each in host.processes() if each.info["name"] == "sleep"]

    with hosts.rankdeck_process("exec", "--", "(sleep 600 &); sleep 600") as process:
        try:
            wait_until(lambda: len(sleepers()) == 6)
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode != 0
    assert "== n1, n2, n3 (interrupted)" in output
    assert "Traceback" not in output
    wait_until(lambda: not any(host.processes() for host in hosts.hosts))


@given(st.text("aé日\r\n"), st.integers(1, 5))
def test_lines_do_not_depend_on_how_the_bytes_arrive(text, step):
    def shown(pieces):
        seen = []
        lines = Lines(seen.append)
        for piece in pieces:
            lines.feed(piece)
        lines.flush()
        return "\n".join(seen)

    data = text.encode()
    assert shown(data[start : start + step] for start in range(0, len(data), step)) == shown([data])
    assert shown([data.replace(b"\r", b"")]) == text.replace("\r", "").removesuffix("\n")
