"""`rankdeck explain` on files and standard input."""

import subprocess
import sys

import pytest

CRASH = "ValueError: bad\nfailed (exitcode: 1)\n"


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("", 1, "raised ValueError: bad"),
        ("- -", 1, "raised ValueError: bad"),
        ("<&-", 2, "no cluster.toml"),
        ("- <&-", 2, "Cannot read -"),
        ("x" * 300, 2, "Cannot read x"),
    ],
    ids=["piped", "twice", "closed", "closed and named", "long name"],
)
def test_sources(tmp_path, words, status, said):
    command = ["sh", "-c", f'"$0" -m rankdeck.tui explain {words} 2>&1', sys.executable]
    result = subprocess.run(command, input=CRASH, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    assert (result.returncode, said in result.stdout) == (status, True), result.stdout
