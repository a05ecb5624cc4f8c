"""What the launcher starts in place of a rank that is to be forked. Arguments: where to ask, and the command."""

import _socket
import marshal
import os
import sys

if __name__ == "__main__":
    caller = _socket.socket(_socket.AF_UNIX)
    caller.connect(f"\0{sys.argv[1]}")
    # Not JSON, whose import takes longer than the rest of this program.
    caller.sendall(marshal.dumps([sys.argv[2:], dict(os.environ)]))
    caller.close()
    # Like the supervisor it never ends by itself, and is not to be taken for a rank in `ps`.
    kept = {
        name: os.environ[name] for name in ("RANKDECK_KEEPER", "LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ
    }
    os.execve(sys.executable, [sys.executable, "-I", "-S", "-c", "import _signal; _signal.pause()"], kept)
