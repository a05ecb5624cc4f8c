import os
import pty

from rankdeck.tui.cli import output


def test_progress_keeps_off_the_line_of_a_question(monkeypatch):
    reader, writer = pty.openpty()
    with open(reader, "rb", buffering=0) as screen, open(writer, "w") as terminal:
        monkeypatch.setattr("sys.stderr", terminal)
        output.transient("before")
        with output.asking():
            output.transient("meanwhile")
        output.transient("after")
        output.note("done")
        shown = b""
        while b"done" not in shown:
            shown += os.read(screen.fileno(), 100)
    assert shown.startswith(b"before\r\x1b[Kafter\r\x1b[Kdone")
