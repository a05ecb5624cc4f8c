"""Both ends of a network probe, for inside a container, where the agent cannot run.

Arguments: ADDRESS TOKEN TARGETS, the last being JSON: [[ip, port, token], ...]

It dials the targets, reports on a line that starts with MARKER, and then greets callers with TOKEN until it is ended.
"""

import contextlib
import errno
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

MARKER = "rankdeck-network:"
_PATIENCE = 5.0


def _dial(target: tuple[str, int, str]) -> dict[str, object]:
    """The fields of the agent's `Probe`."""
    ip, port, token = target
    outcome, detail = "filtered", f"no answer in {_PATIENCE:g} s"
    try:
        with socket.create_connection((ip, port), _PATIENCE) as connection, connection.makefile("rb") as greeting:
            outcome, detail = "open", ""
            if greeting.read(len(token)) != token.encode():
                outcome, detail = "wrong host", "something else answered"
    except TimeoutError:
        pass
    except OSError as error:
        outcome, detail = "refused" if error.errno == errno.ECONNREFUSED else "no route", str(error.strerror)
    return {"outcome": outcome, "port": port, "detail": detail}


def probe(address: str, targets: list[tuple[str, int, str]]) -> tuple[socket.socket | None, list[dict[str, object]]]:
    """Listen at `address` and dial the `targets`. There is no listener where the container lacks that address."""
    server = None
    with contextlib.suppress(OSError):
        server = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    with ThreadPoolExecutor(64) as pool:
        return server, list(pool.map(_dial, targets))


def main() -> None:
    address, token, targets = sys.argv[1:]
    server, probes = probe(address, json.loads(targets))
    print(f"\n{MARKER}{json.dumps({'port': server and server.getsockname()[1], 'probes': probes})}", flush=True)
    while server:
        with contextlib.suppress(ConnectionError), server.accept()[0] as caller:
            caller.sendall(token.encode())


if __name__ == "__main__":
    main()
