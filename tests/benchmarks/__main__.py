"""Runs every benchmark, or the named ones, one after another: python -m tests.benchmarks [NAME...]"""

import os
import platform
import subprocess
import sys

names = [
    "connect",
    "launch",
    "faults",
    "shared",
    "queue",
    "healing",
    "tunnel",
    "network",
    "doctor",
    "explain",
    "screen",
    "sync",
    "first_run",
    "trainer",
    "speed",
    "plan",
]
if unknown := set(sys.argv[1:]) - set(names):
    sys.exit(f"No benchmark is called {', '.join(unknown)}. Choose from: {', '.join(names)}")
print(f"{os.cpu_count()} cores, {platform.platform()}, Python {platform.python_version()}")
failed = []
for name in sys.argv[1:] or names:
    print(f"\n## {name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"{__package__}.{name}"]).returncode:
        failed.append(name)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
