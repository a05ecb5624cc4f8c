"""The options that ssh_config gives a host.

asyncssh's reader rejects trailing comments and drops StrictHostKeyChecking, and `ssh -G` costs a
process for each node. So Host and Include are read here, and `ssh -G` is asked where a file has more.
"""

import asyncio
import contextlib
import glob
import os
import pwd
import re
from collections.abc import Iterator
from subprocess import DEVNULL, PIPE

from ...agent.base.clock import in_time
from ...config.target import Target, target_arguments
from ..link import NodeDown
from .files import load, matches, text_lines

Options = dict[str, list[str]]
"""The arguments of each keyword, in lower case."""

SYSTEM_CONFIG = "/etc/ssh/ssh_config"
_FIX = "Correct it; `ssh -G HOST` shows how ssh reads its configuration."
_LISTS = ("identityfile", "certificatefile")
_OLD_NAMES = {"challengeresponseauthentication": "kbdinteractiveauthentication"}
_PROXIES = {"proxyjump", "proxycommand"}
_COMMANDS = {"proxycommand", "remotecommand", "localcommand", "knownhostscommand"}
_MAX_INCLUDE_DEPTH = 16
_OPENSSH_TIMEOUT = 20
_LINE = re.compile(r"([^\s=]*)\s*=?\s*(.*)", re.DOTALL)
_QUOTED = r""""((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'"""
_WORD = re.compile(rf"""((?:{_QUOTED}|\\.?|[^\s"'\\])+)\s*""")


class _NeedsOpenSsh(Exception):
    """The configuration has conditions that only ssh itself evaluates faithfully."""


def _unquote(piece: re.Match[str]) -> str:
    if piece[3]:
        return piece[3]
    return re.sub(r"""\\(["'\\])""", r"\1", piece[1] or piece[2] or "")


def _split(text: str) -> list[str]:
    words = []
    while text and not text.startswith("#"):
        if not (word := _WORD.match(text)):
            raise ValueError("a quote is not closed")
        words.append(re.sub(rf"""{_QUOTED}|\\(["'\\ ])""", _unquote, word[1]))
        text = text[word.end() :]
    return words


def parse_config(data: bytes) -> list[tuple[str, list[str]]]:
    """Each line's keyword and arguments. Raises ValueError, naming the line."""
    directives = []
    for number, line in enumerate(text_lines(data), 1):
        if not line or line.startswith("#"):
            continue
        name, rest = _LINE.findall(line)[0]
        try:
            if "\0" in line or not name.isprintable():
                raise ValueError("it has a control character")
            arguments = [rest] if name.lower() in _COMMANDS else _split(rest)
            if not any(arguments):
                raise ValueError(f"{name!r} has no value")
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
        directives.append((_OLD_NAMES.get(name.lower(), name.lower()), arguments))
    return directives


def _directives_for(host: str, path: str, folder: str, depth: int = 0) -> Iterator[tuple[str, list[str]]]:
    if depth > _MAX_INCLUDE_DEPTH:
        raise NodeDown("ssh config", f"{path} includes itself.", _FIX)
    try:
        directives = load(path, parse_config) or []
    except ValueError as error:
        raise NodeDown("ssh config", f"{path}, {error}.", _FIX) from None
    applies = True
    for keyword, arguments in directives:
        if keyword == "host":
            applies = matches(host, arguments)
        elif keyword == "match" or (applies and keyword == "canonicalizehostname" and arguments != ["no"]):
            raise _NeedsOpenSsh(f"{path} uses {keyword.capitalize()}")
        elif applies and keyword == "include":
            for pattern in arguments:
                anchored = os.path.join(glob.escape(folder), os.path.expanduser(os.path.expandvars(pattern)))
                for included in sorted(glob.glob(anchored)):
                    yield from _directives_for(host, included, folder, depth + 1)
        elif applies:
            yield keyword, arguments


def read_options(host: str, paths: list[str]) -> Options:
    """The options that apply to a host. The first value of each keyword wins, as in ssh."""
    options: Options = {}
    for path in paths:
        for keyword, arguments in _directives_for(host, path, os.path.dirname(path)):
            if keyword in _LISTS:
                options.setdefault(keyword, []).extend(arguments)
            elif keyword not in _PROXIES or not _PROXIES & options.keys():
                options.setdefault(keyword, arguments)
    name = options.get("hostname", ["%h"])[0]
    options["hostname"] = [re.sub("%([%h])", lambda token: host if token[1] == "h" else "%", name)]
    return options


def _account_home() -> str | None:
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return None


async def ask_openssh(target: Target, user_config: str) -> Options:
    home, account_home = os.path.expanduser("~"), _account_home()
    # ssh looks in the account's home folder, whatever HOME says.
    config = [] if home == account_home else ["-F", user_config if os.path.exists(user_config) else "none"]
    argv = ["ssh", "-G", *config, *target_arguments(target)]
    process = await asyncio.create_subprocess_exec(*argv, stdin=DEVNULL, stdout=PIPE, stderr=PIPE)
    try:
        output, errors = await in_time(process.communicate(), _OPENSSH_TIMEOUT)
    except asyncio.TimeoutError:
        raise NodeDown("ssh config", f"`ssh -G {target.host}` does not finish.", _FIX) from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
    if process.returncode:
        complaint = " ".join(line for line in text_lines(errors) if not line.startswith("Pseudo-terminal"))
        raise NodeDown("ssh config", f"ssh rejects its configuration: {complaint.strip()}", _FIX)
    options: Options = {}
    for line in text_lines(output):
        keyword, _, value = line.partition(" ")
        if keyword.endswith("knownhostsfile"):
            value = value.replace(f"{account_home}/.ssh/", f"{home}/.ssh/")
            options[keyword] = re.split(r" (?=[/~])", value)
        else:
            options.setdefault(keyword, []).append(value)
    return options


async def options_for(target: Target) -> Options:
    user_config = os.path.expanduser("~/.ssh/config")
    try:
        return read_options(target.host, [user_config, SYSTEM_CONFIG])
    except _NeedsOpenSsh as reason:
        try:
            return await ask_openssh(target, user_config)
        except OSError as error:
            message = f"{reason}, which takes the ssh program to read: {error.strerror}."
            raise NodeDown("ssh config", message, "Install the OpenSSH client.") from None
