"""The first process of a container that runs one command. Usage: python -S container_init.py LIBRARY FOLDER ARGV...

It ends when its standard input does, and takes the container with it. So none outlives the agent that started it.
"""

import os
import subprocess
import sys
import threading

STARTED = b"\nrankdeck-container-started\n"


def _end_with_input() -> None:
    while os.read(0, 4096):
        pass
    os._exit(1)


def main() -> None:
    library, folder, *argv = sys.argv[1:]
    threading.Thread(target=_end_with_input, daemon=True).start()
    # Only here is it known what the image sets, and where its Python lies.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    python_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), library]))
    environment = {**os.environ, "PATH": path, "PYTHONPATH": python_path}
    os.write(1, STARTED)
    try:
        status = subprocess.call(argv, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT)
    except OSError as error:
        print(f"{error.strerror} in the container: {error.filename}", flush=True)
        status = 127
    os._exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
