"""Starts the agent at the other end of a link, sending it whatever the node lacks."""

import asyncio
import shlex
import sys
from pathlib import Path

from ..agent import loader
from ..agent.base import codec
from ..agent.base.clock import in_time
from ..config import Node
from . import bundle
from .agent import Agent, Reader
from .link import Channel, Link, NodeDown

START_TIMEOUT = 30
PIP_TIMEOUT = 180
_MAX_BANNER = 1 << 20
_TOO_OLD = 97
_STUB = f"import os, sys; sys.version_info >= (3, 10) or sys.exit({_TOO_OLD}); exec(os.environ.pop('RANKDECK_LOADER'))"
_USUAL_PYTHONS = (
    "/usr/bin/python3 python3 python python3.15 python3.14 python3.13 python3.12 python3.11 python3.10 "
    '"$HOME"/*conda*/bin/python "$HOME"/*forge*/bin/python /opt/*conda*/bin/python '
    '"$HOME"/*conda*/envs/*/bin/python "$HOME"/.pyenv/versions/3*/bin/python'
)


def _script(node: Node) -> bytes:
    pythons = [shlex.quote(sys.executable)] if node.local else [_USUAL_PYTHONS]
    if node.python:
        home = '"$HOME"/' if node.python.startswith("~/") else ""
        pythons.append(home + shlex.quote(node.python.removeprefix("~/")))
    # One compound command, so that sh has read all of it before Python takes over standard input.
    return f"""{{
        for python in {" ".join(pythons)}; do
            command -v "$python" >/dev/null 2>&1 || continue
            RANKDECK_LOADER={shlex.quote(Path(loader.__file__).read_text())} \\
                "$python" -I -c {shlex.quote(_STUB)} {bundle.code_digest()}
            status=$?
            case $status in 2|{_TOO_OLD}|126|127) ;; *) exit $status ;; esac
        done
        echo; echo '{loader.MARKER}{{"python": false}}'; exit 1
    }}\n""".encode()


async def start_agent(link: Link, node: Node) -> Agent:
    if link.is_windows:
        # Imported late, as it loads psutil.
        from .wsl_steps import reach_wsl

        raise NodeDown("Windows", f"{node.target} is Windows' own sshd, not WSL2's.", reach_wsl())
    channel = await link.shell()
    try:
        channel.write(_script(node))
        reader = Reader(channel)
        await _handshake(channel, reader)
    except BaseException:
        channel.close()
        raise
    return Agent(node.name, channel, reader)


async def _handshake(channel: Channel, reader: Reader) -> None:
    timeout = START_TIMEOUT
    # The loader asks for at most two archives before it is ready.
    for _ in range(3):
        try:
            message = await in_time(_next_message(reader), timeout)
        except asyncio.TimeoutError:
            fix = "Check that `ssh NODE true` returns at once; an rc file may be waiting for input."
            raise NodeDown("time-out", f"The agent did not start within {timeout} s.", fix) from None
        except (EOFError, codec.Malformed):
            detail = (await channel.errors()).strip()[-500:] or "it gave no reason"
            raise NodeDown("lost", f"The agent did not start: {detail}", "Try `ssh NODE sh -c true`.") from None
        if message.get("ready"):
            return
        if "python" in message:
            fix = "Install it there (sudo apt install python3), or set `python` in cluster.toml."
            raise NodeDown("no Python", "The node has no Python 3.10 or newer.", fix)
        if "need" not in message:
            raise NodeDown("no Python", str(message.get("error")), str(message.get("fix")))
        if message["need"] == "code":
            archive = bundle.code_archive()
        else:
            archive = await asyncio.to_thread(bundle.psutil_archive, str(message.get("platform")))
        channel.write(len(archive).to_bytes(4, "big") + archive)
        timeout = START_TIMEOUT if archive else PIP_TIMEOUT
    raise NodeDown("lost", "The agent kept asking for its code.")


async def _next_message(reader: Reader) -> dict[str, object]:
    await reader.through(b"\n" + loader.MARKER.encode(), _MAX_BANNER)
    message = codec.parse(await reader.through(b"\n", _MAX_BANNER))
    if not isinstance(message, dict):
        raise codec.Malformed("not a message")
    return message
