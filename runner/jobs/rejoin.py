"""Brings a rebooted node back into its run, for as long as an operator stays connected."""

import asyncio
import os
import time

from ..agent.keeper import client
from ..errors import RankdeckError
from ..findings import Finding
from ..nodes.cluster import Cluster
from ..reporting import Report
from ..runs.merged import ReportedRecord, Run, runs
from ..runs.spec import secret_values

_LOOK_INTERVAL = 1.0


async def rejoin_rebooted_nodes(cluster: Cluster, report: Report) -> None:
    """Start a keeper wherever a live run has lost one. Runs until it is cancelled, and copies no code."""
    tried: set[tuple[str, float]] = set()
    while True:
        for run in runs(cluster):
            for dead in _dead_keepers(run):
                if (death := (dead.record.folder, dead.record.updated)) not in tried:
                    tried.add(death)
                    await _revive(cluster, run, dead, report)
        await asyncio.sleep(_LOOK_INTERVAL)


def _dead_keepers(run: Run) -> list[ReportedRecord]:
    """The keepers in reach that have died while their run goes on."""
    if run.restarting or not any(seen.live for seen in run.current) or any(seen.record.outcome for seen in run.current):
        return []
    return [seen for seen in run.current if seen.reachable and seen.record.abandoned and not seen.record.alive]


async def _revive(cluster: Cluster, run: Run, dead: ReportedRecord, report: Report) -> None:
    node, host = dead.record.node, next(seen for seen in run.current if seen.live)
    try:
        invitation = await cluster.agent(host.via).call(client.invite, cluster.config.name, host.record.folder)
        secrets = secret_values(cluster.config.nodes[dead.via], cluster.config.job(run.job), os.environ)
        await cluster.agent(dead.via).call(client.revive, invitation, node, secrets, time.time())
    except RankdeckError as error:
        fix = f"`rankdeck restart {run.job}` takes it in."
        report(Finding("node-rebooted", "warning", node, f"it could not rejoin {run.job}: {error.message}", fix=fix))
    else:
        report(f"{node} is back, and waits to rejoin {run.job}.")
