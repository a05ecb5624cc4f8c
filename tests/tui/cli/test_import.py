"""`rankdeck import` as a command."""

import subprocess
import sys

from rankdeck.runner.config import load_config


def test_a_dry_run_prints_what_the_real_one_writes(tmp_path):
    def run(*flags):
        argv = [sys.executable, "-m", "rankdeck.tui", "import", "-", "--command", "train.py", *flags]
        hostfile = "a slots=2\r\nb slots=1\r\n".encode("utf-16")
        return subprocess.run(argv, cwd=tmp_path, input=hostfile, capture_output=True, check=True).stdout

    printed = run("--dry-run")
    assert not list(tmp_path.iterdir())
    assert run() == b""
    assert (tmp_path / "cluster.toml").read_bytes() == printed
    assert [node.nproc for node in load_config(tmp_path).nodes.values()] == [2, 1]
