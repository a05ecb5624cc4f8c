"""Gives each failing link one cause."""

from collections.abc import Iterator, Mapping

from ...agent.machine.windows import WindowsFacts
from ...agent.network.listener import Listening
from ...findings import Finding
from ..addresses import subnet
from ..links import LinkSurvey, PairLink
from . import addressing, paths
from .firewalls import detours, firewall_findings


def port_in_use(node: str, listening: Listening) -> list[Finding]:
    """The finding for a rendezvous port that is taken on the node of rank 0."""
    if not (holder := listening.holder):
        return []
    fix = "Remove `port` from the job, and the first free one from 29500 is taken."
    if holder.pid:
        who = f"{holder.command or 'a process'} (pid {holder.pid})"
        fix += f"\nOr, if that process is a leftover, end it on {node}: kill {holder.pid}"
    else:
        who = "another user's process" if holder.ip else "a run that is starting, or an open connection"
        fix += f"\nOr see what holds it on {node}: sudo ss -tanp 'sport = :{holder.port}'"
    summary = f"The job's port {holder.port} is taken on {node} by {who}."
    return [Finding("port-in-use", "error", node, summary, f"Port {holder.port} could not be bound.", fix)]


def _host_is_there(survey: LinkSurvey, link: PairLink) -> bool:
    """Whether a failed call got as far as the node, so that it was a firewall that ended it."""
    probe, chosen = link.ephemeral, survey.chosen[link.target]
    if probe is None or probe.outcome in ("no route", "wrong host"):
        return False
    on_link = subnet(chosen.address) in survey.hosts[link.source].subnets and chosen.interface.kind != "virtual"
    return bool(probe.neighbour) or on_link or link.address == survey.hosts[link.target].reached_at


def judge(
    survey: LinkSurvey, port: int | None, windows: Mapping[str, WindowsFacts], thorough: bool
) -> Iterator[Finding]:
    """Turn what the probes saw into findings. `windows` has the WSL nodes that some peer failed to reach."""
    yield from addressing.wrong_keys(survey)
    gloo = list(addressing.gloo_findings(survey))
    yield from gloo
    blocked, lost = [], []
    for node, host in survey.hosts.items():
        if node not in survey.chosen:
            fix = f"Connect {node} to its peers' network."
            yield Finding(
                "no-common-network", "error", node, f"{node} has no network.", addressing.inventory(host), fix
            )
            continue
        afar = survey.remote(node)
        failing = [link for link in afar if not link.connects and link.source in survey.chosen]
        absent = [link for link in failing if not _host_is_there(survey, link)]
        if (
            failing
            and len(failing) == len(afar)
            and (nat := addressing.behind_nat(survey, node, windows.get(node, WindowsFacts())))
        ):
            yield nat
        elif (
            absent and host.pinned and host.reached_at != survey.chosen[node].ip and len(host.usable) > len(host.pinned)
        ):
            yield addressing.unreachable_key(survey, node, absent)
        else:
            lost += absent
            blocked += [link for link in failing if link not in absent]
            # Between two nodes of one machine, only its firewall can be in the way.
            blocked += [link for link in survey.inbound(node) if link not in afar and not link.connects]
            blocked += [
                link
                for link in survey.inbound(node)
                if link.connects and link.rendezvous and link.rendezvous.outcome != "open"
            ]
    if any(finding.id == "ip-family-mismatch" for finding in gloo):
        lost = [link for link in lost if survey.chosen[link.source].family == survey.chosen[link.target].family]
    yield from paths.no_way(survey, lost)
    yield from firewall_findings(survey, blocked, port, windows)
    yield from detours(survey, port)
    yield from paths.black_holes(survey, [link for link in survey.links if link.connects and not link.carries])
    yield from addressing.shared_subnets(survey, thorough)
