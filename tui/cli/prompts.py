"""Asks for passwords and host keys on the controlling terminal, as ssh does."""

import asyncio
import os
import select
import termios

from ...runner.text import printable
from . import output


class TerminalPrompter:
    async def secret(self, question: str) -> str | None:
        return await ask(question.rstrip(": ") + ": ", hidden=True) or None

    async def trust(self, host: str, fingerprint: str) -> bool:
        answer = await ask(f"The host key of {host} is not known yet:\n  {fingerprint}\nTrust it? [y/N] ")
        return answer.strip().lower() in ("y", "yes")


def terminal_prompter() -> TerminalPrompter | None:
    """A prompter for the controlling terminal, or None without one."""
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
    except OSError:
        return None
    return TerminalPrompter()


async def ask(question: str, hidden: bool = False) -> str:
    """One line from the terminal. Other nodes go on connecting meanwhile, and Ctrl-C still works."""
    with output.asking(), open("/dev/tty", "r+b", buffering=0) as terminal:
        settings = termios.tcgetattr(terminal)
        try:
            if hidden:
                quiet = [*settings[:3], settings[3] & ~termios.ECHO | termios.ECHONL, *settings[4:]]
                termios.tcsetattr(terminal, termios.TCSANOW, quiet)
            terminal.write(printable(question).encode())
            # Polled, as the event loop of macOS (kqueue) cannot watch /dev/tty.
            while not select.select([terminal], [], [], 0)[0]:
                await asyncio.sleep(0.03)
            return (terminal.read(4096) or b"").decode(errors="replace").rstrip("\r\n")
        finally:
            termios.tcsetattr(terminal, termios.TCSANOW, settings)
