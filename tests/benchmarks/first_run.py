"""Times `init`, `setup` and `run` from bare test hosts, with real wheels sent from the operator.

python -m tests.benchmarks.first_run [--hosts 3] [--uv] [--wheels DIR]
"""

import argparse
import shutil
import time

from uv import find_uv_bin

from tests.lab import Lab
from tests.wheels import download_wheels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=3)
    parser.add_argument("--uv", action="store_true", help="give the hosts uv; else they use venv and pip")
    parser.add_argument("--wheels", help="wheels that were downloaded before")
    options = parser.parse_args()
    with Lab(options.hosts) as lab:
        wheels = lab.operator.home / "wheels"
        if options.wheels:
            shutil.copytree(options.wheels, wheels)
        else:
            download_wheels(wheels)
        for host in lab.hosts if options.uv else ():
            shutil.copy(find_uv_bin(), host.write(".local/bin/uv", "", 0o755))
        lab.project({"notes.txt": ""})
        print(f"{sum(path.stat().st_size for path in wheels.iterdir()) / 1e6:.0f} MB of wheels")
        setup = ("setup", "--wheels", "../wheels")
        for argv in (("init", *(h.name for h in lab.hosts)), setup, setup, ("run", "--", "--max-steps", "5")):
            began = time.monotonic()
            lab.rankdeck(*argv, check=True, timeout=1200)
            print(f"{argv[0]:6} {time.monotonic() - began:6.1f} s", flush=True)


if __name__ == "__main__":
    main()
