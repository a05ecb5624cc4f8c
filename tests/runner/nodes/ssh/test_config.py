"""ssh_config is read as OpenSSH reads it."""

import asyncio
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.config.target import Target
from rankdeck.runner.nodes.link import NodeDown
from rankdeck.runner.nodes.ssh.config import ask_openssh, parse_config, read_options
from rankdeck.runner.nodes.ssh.settings import build_settings, settings_for

needs_ssh = pytest.mark.skipif(not shutil.which("ssh"), reason="needs the OpenSSH client")
BOX = Target(None, "box", None)
LINES = [
    "Host box",
    "Host b?x other",
    "Host * !box",
    "Host other",
    "host=*",
    "  HostName %h.LAN # trailing",
    "HostName=10.0.0.1",
    "User bob # me",
    'user "ann"',
    "Port = 2222",
    "\tPort 22",
    'IdentityFile "~/my keys/%r"',
    r"IdentityFile ~/a\ b#c",
    "IdentitiesOnly yes",
    "ProxyJump a@hop:23,hop2",
    "ProxyCommand nc '%h' %p",
    "StrictHostKeyChecking off",
    "StrictHostKeyChecking accept-new",
    "UserKnownHostsFile /dev/null",
    "UserKnownHostsFile none",
    "UserKnownHostsFile /a /b",
    "UserKnownHostsFile /hosts/%C",
    "ChallengeResponseAuthentication no",
    "HostKeyAlias twin",
    "ConnectTimeout 1m30",
    "PasswordAuthentication no",
    "BatchMode yes",
    "AddressFamily inet6",
    "IdentityAgent none",
    "Include {folder}/part*",
    "# Port 1",
]


@pytest.fixture
def user_config(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    return tmp_path / ".ssh/config"


@needs_ssh
@given(st.lists(st.sampled_from(LINES), max_size=12))
def test_agrees_with_openssh(user_config, lines):
    part = user_config.with_name("part1")
    part.write_text("User included\nHost other\nPort 9\n")
    part.chmod(0o600)
    text = "\n".join(lines).format(folder=user_config.parent)
    user_config.write_text(f"{text}\nHost *\nIdentityFile /last\n")
    ours = build_settings(BOX, read_options("box", [str(user_config)]))
    assert ours == build_settings(BOX, asyncio.run(ask_openssh(BOX, str(user_config))))


@given(st.binary() | st.text("Host \"'\\#=\n").map(str.encode))
def test_any_file_is_read_or_its_bad_line_named(data):
    try:
        assert all(arguments for _, arguments in parse_config(data))
    except ValueError as error:
        assert str(error).startswith("line ")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_files_saved_on_windows(user_config, encoding):
    user_config.write_bytes("Host box\r\n  User zoë\r\n".encode(encoding))
    assert (await settings_for(BOX)).user == "zoë"


async def test_target_then_user_then_system(user_config, system_config):
    user_config.write_text("Include conf.d/*\n")
    user_config.with_name("conf.d").mkdir()
    user_config.with_name("conf.d").joinpath("box").write_text("Host box\nUser mine\n")
    system_config.write_text("User everyone\nPort 2200\n")
    assert (await settings_for(BOX)).account == "mine@box port 2200"
    assert (await settings_for(Target("dev", "box", 22))).account == "dev@box"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('Host box\nUser "bob', "config, line 2: a quote is not closed"),
        ("Port", "line 1: 'Port' has no value"),
        ("\x1b[32mHost box", "line 1: it has a control character"),
        ("Port ssh", "the port 'ssh'"),
        ("ConnectTimeout soon", "ConnectTimeout"),
        ("StrictHostKeyChecking maybe", "StrictHostKeyChecking"),
        ("Include config", "includes itself"),
        pytest.param("Match nonsense x", "ssh rejects", marks=needs_ssh),
    ],
)
async def test_mistakes_are_named(user_config, text, cause):
    user_config.write_text(text)
    with pytest.raises(NodeDown, match=cause) as caught:
        await settings_for(BOX)
    assert caught.value.reason == "ssh config"


async def test_match_without_the_ssh_program(user_config, monkeypatch):
    user_config.write_text("Match host box\nUser bob\n")
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(NodeDown, match="uses Match") as caught:
        await settings_for(BOX)
    assert "OpenSSH client" in caught.value.fix


async def test_an_untidy_config_connects(desk, n1):
    desk.configure("Include conf.d/*")
    desk.lab.operator.write(
        ".ssh/conf.d/attic",
        f"Host attic # upstairs\n HostName {n1.address}\n User ops # me\n"
        " IdentityFile ~/.ssh/gone\n IdentityFile ~/.ssh/id_ed25519\n ControlMaster auto\n"
        " RemoteCommand tmux attach\n RequestTTY force\n ForwardAgent yes\n",
    )
    link = await desk.dialer.connect("attic")
    assert await desk.output(link, "tty; echo ${SSH_AUTH_SOCK-no agent}") == b"not a tty\nno agent\n"


async def test_match_connects(desk, n1):
    desk.configure(f'Match originalhost attic exec "test 1 = 1"\n HostName {n1.address}\n User ops')
    assert await desk.hostname("attic") == "n1"
