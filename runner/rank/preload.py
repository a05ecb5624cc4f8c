"""Loads the library of tunnel.c into a launcher, and so into the ranks that it starts.

This is done in the launcher itself, as only there is it known what a container's image preloads.
"""

from __future__ import annotations

import os
import re
import sys

VARIABLE, ADMIT = "RANKDECK_TUNNEL", "RANKDECK_ADMIT"
_LIBRARIES = os.path.join(os.path.dirname(__file__), "tunnel-")
LIBRARY = f"{_LIBRARIES}{os.uname().machine}.so"


def is_built(architecture: str) -> bool:
    return os.path.exists(f"{_LIBRARIES}{architecture}.so")


def load() -> None:
    """Start this process anew with the library. Call it first of all."""
    # LD_PRELOAD has no way to quote its separators.
    usable = os.path.exists(LIBRARY) and not re.search("[ :]", LIBRARY)
    if usable and LIBRARY not in _preloaded():
        _set_preloaded([*_preloaded(), LIBRARY])
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def pass_on() -> str:
    """Once the environment is final, have children load the library if it has work to do there.

    Returns why that cannot be done, or nothing. A tunnelled run cannot go on without it, and exits.
    """
    users_own = [entry for entry in _preloaded() if entry != LIBRARY]
    _set_preloaded(users_own)
    if "any" in os.environ.get(ADMIT, "").split():
        del os.environ[ADMIT]
    if VARIABLE not in os.environ and ADMIT not in os.environ:
        return ""
    with open("/proc/self/maps", "rb") as mapped:
        if os.fsencode(os.path.realpath(LIBRARY)) in mapped.read():
            _set_preloaded([*users_own, LIBRARY])
            return ""
    problem = (
        f"{LIBRARY} could not be preloaded. It needs a dynamically linked Python on x86_64 or aarch64, "
        "and a path without a space or a colon (XDG_CACHE_HOME moves it)."
    )
    if VARIABLE in os.environ:
        sys.exit(f"The tunnel's library {problem}")
    return problem


def _preloaded() -> list[str]:
    return re.findall("[^ :]+", os.environ.get("LD_PRELOAD", ""))


def _set_preloaded(libraries: list[str]) -> None:
    if libraries:
        os.environ["LD_PRELOAD"] = ":".join(libraries)
    else:
        os.environ.pop("LD_PRELOAD", None)
