"""The real `rankdeck` on a pseudo-terminal, for timing what a user would see."""

import fcntl
import os
import pty
import re
import select
import struct
import termios
import time

import psutil

ESCAPE = re.compile(rb"\x1b\[[0-9;?]*[a-zA-Z]")


class Terminal:
    def __init__(self, lab, columns, rows):
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        env = {"TERM": "xterm-256color", "COLORTERM": "truecolor", "LANG": "en_US.UTF-8"}
        self.began = time.perf_counter()
        self._process = lab.rankdeck_process(stdin=slave, stdout=slave, stderr=slave, env=env)
        self.process = psutil.Process(self._process.pid)
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        os.close(self._master)

    def _read(self, timeout):
        ready = select.select([self._master], [], [], max(0, timeout))[0]
        return os.read(self._master, 1 << 20) if ready else b""

    def idle(self, seconds):
        """Take what is drawn, as a terminal does."""
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            self._read(end - time.perf_counter())

    def until(self, pattern, timeout=120, plain=False):
        """Wait until `pattern` is drawn, and return the match. `plain` leaves the escapes out first."""
        drawn, end = b"", time.perf_counter() + timeout
        while not (match := re.search(pattern.encode(), ESCAPE.sub(b"", drawn) if plain else drawn)):
            assert time.perf_counter() < end, f"{pattern} was not drawn: {ESCAPE.sub(b'', drawn)[-3000:].decode()}"
            drawn = drawn[-100_000:] + self._read(1)
        return match

    def press(self, key, pattern, plain=False):
        """Seconds from the key until its effect is drawn."""
        began = time.perf_counter()
        os.write(self._master, key.encode())
        self.until(pattern, plain=plain)
        return time.perf_counter() - began
