"""Sync to three hosts, beside rsync and scp. Run as root: python -m tests.benchmarks.sync [files|big|link|many]...

Every tool copies to the three hosts at once. `command` is `rankdeck sync` from its start to its end, and `connected`
is the same work on open connections, as in the screen or during a launch. Rounds alternate between the tools.
`link` sends the big file to one host, over a link of 1 Gbit/s.
"""

import asyncio
import os
import statistics
import sys
import time

from rankdeck.runner.config import load_config
from rankdeck.runner.nodes.cluster import Cluster
from rankdeck.runner.sync.push import list_project, sync_nodes
from tests.lab import Lab
from tests.lab.host import UID

LONG_AGO = (1e9, 1e9)


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def nodes_of(lab):
    return "".join(f"[nodes.{host.name}]\n" for host in lab.hosts)


def on_all(lab, command):
    hosts = "".join(f"{host.name}\n" for host in lab.hosts)
    lab.operator.run("xargs", "-P3", "-I{}", *command.split(), input=hosts, timeout=900)


async def connected(lab):
    """Seconds for the sync, and the longest that the event loop, and so the screen, was held up."""
    config, stalls = load_config(lab.operator.home / "project/cluster.toml"), [0.0]

    async def tick():
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.005)
            stalls.append(time.perf_counter() - before - 0.005)

    async with Cluster(config) as cluster:
        await cluster.await_first_contact()
        ticking, start = asyncio.create_task(tick()), time.perf_counter()
        result = await sync_nodes(cluster, await list_project(config, ()), list(config.nodes), lambda news: None)
        ticking.cancel()
        assert not result.findings
        return time.perf_counter() - start, max(stalls)


def compare(lab, title, rival, rival_command, rounds, before_each=lambda: None):
    times = {rival: [], "command": [], "connected": []}
    stalls = []
    for _ in range(rounds):
        before_each()
        times[rival].append(timed(lambda: on_all(lab, rival_command)))
        before_each()
        times["command"].append(timed(lambda: lab.rankdeck("sync", check=True, timeout=900)))
        before_each()
        with lab.as_operator():
            seconds, stall = asyncio.run(connected(lab))
        times["connected"].append(seconds)
        stalls.append(stall)
        print(*(f"{label} {series[-1]:.2f} s" for label, series in times.items()), sep=", ", file=sys.stderr)
    print(title)
    for label, series in times.items():
        median = statistics.median(series)
        ratio = median / statistics.median(times[rival])
        print(f"  {label:10} {median:6.2f} s ({min(series):.2f} to {max(series):.2f})  {ratio:.2f}x {rival}'s time")
    print(f"  longest stall of the event loop: {max(stalls) * 1000:.0f} ms", flush=True)


def unchanged(lab, count, rounds):
    project = lab.project({"cluster.toml": nodes_of(lab), ".gitignore": "*.log\nbuild/\n"})
    for number in range(count):
        path = project / f"part{number // 100}/file{number}.txt"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"{number}\n" * 200)
        os.utime(path, LONG_AGO)
    rsync = "rsync -a --delete project/ {}:copy/"
    first = timed(lambda: on_all(lab, rsync)), timed(lambda: lab.rankdeck("sync", check=True, timeout=900))
    print(f"{count:,} new files, once: rsync {first[0]:.2f} s, command {first[1]:.2f} s")
    with lab.as_operator():
        asyncio.run(connected(lab))
    compare(lab, f"{count:,} unchanged files", "rsync", rsync, rounds)


def big_file(lab, rate=None):
    for host in lab.hosts:
        host.rate(rate)
    path = lab.project({"cluster.toml": nodes_of(lab)}) / "big.bin"
    lab.rankdeck("sync", check=True)
    with path.open("wb") as file:
        for _ in range(1000):
            file.write(os.urandom(1_000_000))
    os.chown(path, UID, UID)

    def make_new():
        for host in lab.hosts:
            for name in ("big.bin", "rankdeck/project/big.bin"):
                (host.home / name).unlink(missing_ok=True)
        # A new time, so that rankdeck has to read the file for its checksum in every round.
        path.touch()

    compare(lab, f"a new file of 1 GB, link {rate or 'unlimited'}", "scp", "scp -q project/big.bin {}:", 3, make_new)


CASES = {
    "files": lambda lab: unchanged(lab, 10_000, 7),
    "big": big_file,
    "link": lambda lab: big_file(lab, "1gbit"),
    "many": lambda lab: unchanged(lab, 100_000, 3),
}

if __name__ == "__main__":
    for case in sys.argv[1:] or ["files", "big", "link"]:
        with Lab(1 if case == "link" else 3) as hosts:
            CASES[case](hosts)
