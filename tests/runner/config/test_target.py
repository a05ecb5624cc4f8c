import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.config.target import Target, parse_target, ssh_argv


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("laptop", (None, "laptop", None)),
        ("dev@laptop.lan:2222", ("dev", "laptop.lan", 2222)),
        ("me@corp.example@box", ("me@corp.example", "box", None)),
        ("ssh://dev@box:22", ("dev", "box", 22)),
        ("[::1]:22", (None, "::1", 22)),
        ("dev@fd00::1:22", ("dev", "fd00::1:22", None)),
        ("fe80::1%eth0", (None, "fe80::1%eth0", None)),
    ],
)
def test_forms(text, parts):
    assert parse_target(text) == Target(*parts)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no valid host"),
        ("-v", "starts with '-'"),
        ("dev@-v", "starts with '-'"),
        ("box -p 22", "space"),
        ("@box", "user name"),
        ("box:", "port"),
        ("box:0", "port"),
        ("box:65536", "port"),
        ("box:ssh", "port"),
        ("[::1", r"\[fd00::1\]:22"),
        ("a;b", "no valid host"),
    ],
)
def test_mistakes_are_named(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_target(text)


@given(st.text("ab1:@[]%.-$;' \n") | st.text())
def test_any_text_is_refused_or_round_trips(text):
    try:
        target = parse_target(text)
    except ValueError:
        return
    assert not set(target.host) & set(" \n$;'") and not target.host.startswith("-")
    user = f"{target.user}@" if target.user else ""
    assert parse_target(f"{user}[{target.host}]" + (f":{target.port}" if target.port else "")) == target


def test_ssh_argv_opens_a_shell(make_lab):
    lab = make_lab(1)
    lab["n1"].sshd("Port 2222")
    argv = ssh_argv(f"ops@{lab['n1'].address}:2222", "/home/ops/.ssh/id_ed25519")
    assert lab.operator.run(*argv, input="hostname\n").stdout.endswith("n1\n")


def test_asyncssh_is_imported_only_by_the_dialer_and_silently():
    script = (
        "import sys, rankdeck.runner.config.target\n"
        "assert 'asyncssh' not in sys.modules\n"
        "import rankdeck.runner.nodes.ssh.dialer"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
