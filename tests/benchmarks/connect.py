"""Logging in to 64 hosts at once, beside OpenSSH. Run as root: python -m tests.benchmarks.connect"""

import asyncio
import os
import statistics
import time

from rankdeck.runner.nodes.ssh.dialer import SshDialer
from tests.lab import Lab

HOSTS = 64
ROUNDS = 5


async def run_true(dialer, name):
    channel = await (await dialer.connect(name)).shell()
    channel.write(b"echo; exit\n")
    assert await channel.read() == b"\n"


async def with_dialer(names):
    dialer = SshDialer(None)
    await asyncio.gather(*(run_true(dialer, name) for name in names))
    dialer.close()


def measure(label, work):
    wall, cpu = [], []
    for _ in range(ROUNDS):
        before, start = sum(os.times()[:4]), time.perf_counter()
        work()
        wall.append(time.perf_counter() - start)
        cpu.append(sum(os.times()[:4]) - before)
    spread = f"{min(wall):.2f} to {max(wall):.2f}"
    per_host = statistics.median(cpu) / HOSTS * 1000
    print(f"{label:32} {statistics.median(wall):.2f} s ({spread}), {per_host:.1f} ms of operator CPU a host")


def main():
    with Lab(HOSTS) as lab, lab.as_operator():
        names = [host.name for host in lab.hosts]
        measure("rankdeck", lambda: asyncio.run(with_dialer(names)))
        parallel_ssh = ["xargs", f"-P{HOSTS}", "-I{}", "ssh", "-oKexAlgorithms=curve25519-sha256", "{}", "true"]
        measure("ssh, in parallel", lambda: lab.operator.run(*parallel_ssh, input="\n".join(names)))
        with open(lab.operator.home / ".ssh/config", "a") as config:
            config.write("Match all\n")
        measure("rankdeck, ssh_config with Match", lambda: asyncio.run(with_dialer(names)))


if __name__ == "__main__":
    main()
