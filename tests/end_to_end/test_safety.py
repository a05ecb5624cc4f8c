"""The promises of docs/limits.md that no single part's tests cover."""

import re

import pytest

from rankdeck.runner.config import load_config
from tests.tui.driving import opened

from .project import Project


def test_only_the_listed_nodes_are_contacted_and_nothing_runs_sudo_or_a_firewall(lab):
    listed, stranger = [lab.operator, *lab.hosts[:2]], lab["n3"]
    allowed = ", ".join(["127.0.0.0/8", *(host.address for host in listed)])
    for host in listed:
        rule = f"ip daddr != {{ {allowed} }} counter drop"
        host.firewall(f"table ip watch {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}")
        for program in ("sudo", "su", "pkexec", "nft", "iptables", "ufw", "firewall-cmd"):
            host.write(f"traps/{program}", '#!/bin/sh\necho "$0 $*" >> ~/trapped\n', 0o755)
        host.write(".bashrc", "PATH=~/traps:$PATH\n")
    Project(lab, "print('done')", {"n1": {}, "n2": {}}, launcher="env")
    path = {"PATH": "/home/ops/traps:/usr/bin:/bin"}
    for command in ("status", "net", "run", "doctor", "pull"):
        lab.rankdeck(command, env=path, check=True)
    for host in listed:
        assert re.findall(r"counter packets (\d+)", host.root("nft", "list", "ruleset").stdout) == ["0"]
        assert not (host.home / "trapped").exists()
    lab.operator.run("ssh", "-oConnectTimeout=1", stranger.name, "true", check=False)
    assert "packets 0" not in lab.operator.root("nft", "list", "ruleset").stdout, "the counter does count"


def test_text_from_the_config_is_never_shell_syntax_or_an_escape(make_lab):
    lab = make_lab(1)
    odd = "$(touch ~/ran) `touch ~/ran`; touch ~/ran '\""
    project = Project(
        lab, "import os; print(os.getcwd(), os.environ['ODD'])", launcher="env", env={"ODD": f"{odd}\x1b[2J"}
    )
    lab["n1"].run("mkdir", odd.replace("/", ""))
    lab["n1"].run("ln", "-s", "/usr/bin/python3", f"{odd.replace('/', '')}/python")
    project.config["nodes"]["n1"] = {"workdir": f"~/{odd}", "python": f"~/{odd.replace('/', '')}/python"}
    project.save()
    assert lab.rankdeck("run", check=True).stdout == f"n1 0 | /home/ops/{odd} {odd}\n"
    assert "\x1b" not in lab.rankdeck("run", "--dry-run", check=True).stdout
    assert not (lab["n1"].home / "ran").exists()


FLOOD = """
import os, sys
while True:
    sys.stdout.buffer.write(os.urandom(4000) + b"\\n\\x1b[2J\\x1b]0;title\\x07[/b] [@click=app.quit]flood\\n" * 20)
"""


@pytest.mark.slow
async def test_endless_garbage_from_a_rank_neither_drives_the_terminal_nor_locks_the_keys(make_lab):
    lab = make_lab(1)
    lab["n1"].cpu_quota(0.2)
    project = Project(lab, FLOOD, launcher="env")
    lab.rankdeck("run", "--detach", check=True)
    with lab.as_operator():
        async with opened(load_config(project.folder), size=(130, 36)) as screen:
            for key in ("escape", "l", "escape"):
                await screen.press(key)
                await screen.shows("[/b] [@click=app.quit]flood")
                assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", screen.text)
            await screen.press("K", "y")
            await screen.shows("stopped")
    project.await_nothing_left()
