"""The first code to run on a node: fetches the agent and psutil into a cache, then starts the agent.

It is sent as text, so it imports nothing of rankdeck until the cache is filled.
"""

import importlib
import importlib.util
import json
import os
import sys
from typing import BinaryIO

MARKER = "RANKDECK-AGENT "


def say(**message: object) -> None:
    # The newline ends whatever the login shell printed.
    print(f"\n{MARKER}{json.dumps(message)}", flush=True)


def cache_folders() -> list[str]:
    """Where the cache may lie, best first. The others serve when the home folder is full or read-only."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [f"{home}/rankdeck", f"/tmp/rankdeck-cache-{os.getuid()}", f"/dev/shm/rankdeck-cache-{os.getuid()}"]


def cached(name: str) -> str | None:
    for cache in cache_folders():
        if os.path.isdir(f"{cache}/{name}") and os.lstat(cache).st_uid == os.getuid():
            return f"{cache}/{name}"
    return None


def install(name: str, archive: bytes) -> str:
    """Unpack `archive` into the cache in one step. An empty one means psutil, from pip."""
    import io
    import subprocess
    import tempfile
    import zipfile

    problems = []
    for cache in cache_folders():
        try:
            os.makedirs(cache, mode=0o700, exist_ok=True)
            if os.lstat(cache).st_uid != os.getuid():
                raise PermissionError("it belongs to another user")
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                if archive:
                    zipfile.ZipFile(io.BytesIO(archive)).extractall(f"{scratch}/new")
                else:
                    pip = [sys.executable, "-m", "pip", "install", "--target", f"{scratch}/new", "psutil"]
                    subprocess.run(pip, check=True, stdin=subprocess.DEVNULL, capture_output=True)
                os.rename(f"{scratch}/new", f"{cache}/{name}")
        except subprocess.CalledProcessError as error:
            detail = error.stderr.decode(errors="replace").strip()[-300:]
            say(error=f"psutil is missing and pip could not fetch it: {detail}", fix="sudo apt install python3-psutil")
            sys.exit(1)
        except OSError as error:
            problems.append(f"{cache}: {error}")
        # Another agent may have won the race to the same name.
        if folder := cached(name):
            return folder
    say(error=f"The agent cannot be stored. {'; '.join(problems)}", fix="Free some space in the home folder.")
    sys.exit(1)


def fetch(name: str, requests: BinaryIO, **request: object) -> str:
    if folder := cached(name):
        return folder
    say(**request)
    size = int.from_bytes(requests.read(4), "big")
    return install(name, requests.read(size))


def start(digest: str) -> None:
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.path.insert(0, fetch(f"code-{digest}", requests, need="code") + "/agent")
    if importlib.util.find_spec("psutil") is None:
        system = os.uname()
        libc = "glibc" if "CS_GNU_LIBC_VERSION" in os.confstr_names else "other"
        platform = f"{system.sysname}-{system.machine}-{libc}"
        sys.path.append(fetch(f"psutil-{platform}", requests, need="psutil", platform=platform))
    try:
        importlib.import_module("psutil")
    except ImportError as error:
        say(error=f"psutil does not load in {sys.executable}: {error}", fix="sudo apt install python3-psutil")
        sys.exit(1)
    server = importlib.import_module("rankdeck.runner.agent.server")
    say(ready=True)
    server.main(requests)


if __name__ == "__main__":
    start(sys.argv[1])
