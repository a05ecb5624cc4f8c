"""Gives a forked process its own command line and environment in /proc, for `ps`, `pkill` and the keeper."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Sequence

_PR_SET_MM, _PR_SET_MM_MAP = 35, 14
_MAP = struct.Struct("=11QQII")
_OWN_EXECUTABLE = 0xFFFFFFFF


def show_as(argv: Sequence[str]) -> bool:
    """Show `argv` and the present environment. False if the kernel does not allow it."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    words = b"".join(os.fsencode(word) + b"\0" for word in argv)
    text = words + b"".join(b"%b=%b\0" % variable for variable in os.environb.items())
    # Never freed: the kernel reads it for as long as the process lives.
    start = libc.malloc(len(text))
    ctypes.memmove(start, text, len(text))
    with open("/proc/self/stat", "rb") as stat:
        fields = [b"", b"", b"", *stat.read().rpartition(b")")[2].split()]
    code, data, heap, stack = fields[26:28], fields[45:47], fields[47], fields[28]
    areas = [start, start + len(words), start + len(words), start + len(text)]
    prctl, sbrk, zero = libc.prctl, libc.sbrk, ctypes.c_ulong(0)
    layout = _MAP.pack(*map(int, [*code, *data, heap]), sbrk(zero), int(stack), *areas, 0, 0, _OWN_EXECUTABLE)
    return not prctl(_PR_SET_MM, ctypes.c_ulong(_PR_SET_MM_MAP), layout, ctypes.c_ulong(len(layout)), zero)
