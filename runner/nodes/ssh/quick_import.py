"""Imports asyncssh without its search for liboqs, which runs the C compiler and the linker on every start.

The one key exchange that needs that library is never the only one that a stock sshd offers.
"""

import ctypes.util
import importlib


def import_asyncssh() -> None:
    search = ctypes.util.find_library
    ctypes.util.find_library = lambda name: None if name.endswith("oqs") else search(name)
    try:
        importlib.import_module("asyncssh")
    finally:
        ctypes.util.find_library = search
