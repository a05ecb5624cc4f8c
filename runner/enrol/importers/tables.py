"""Gives imported machines and their job names, beside those that cluster.toml has already."""

import dataclasses
import json
import shlex
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import psutil

from ...config.model import Config
from ...config.target import parse_target
from ...errors import UsageError
from ...text import plural
from .. import write
from ..write import Tables
from .model import Imported, ImportedMachine, bare_host, is_loopback, like


@dataclass(frozen=True)
class Additions:
    """What the input does not say. `hosts` name its unnamed machines, in rank order; or all of them."""

    hosts: Sequence[str] = ()
    job: str | None = None
    command: str | None = None
    launcher: str | None = None


def own_names() -> set[str]:
    """What a file may call this machine. No resolver is asked."""
    addresses = {each.address for listed in psutil.net_if_addrs().values() for each in listed}
    return {socket.gethostname(), *filter(write.is_address, addresses)}


def to_tables(imported: Imported, given: Additions, existing: Config | None, own: Collection[str]) -> Tables:
    """The tables for cluster.toml, with a job if the input or `given` has a command. Adds to `imported.notes`."""
    machines = _with_hosts(imported, given.hosts) if given.hosts else imported.machines
    for host in filter(None, (machine.host for machine in machines)):
        write.check_host(host)
    if imported.is_count_open and not given.hosts:
        imported.note("The input does not give --nnodes, so there may be more machines than those below.")
    known = list(existing.nodes) if existing else []
    nodes: dict[str, dict[str, Any]] = {}
    members: list[str] = []
    unnamed: dict[int, ImportedMachine] = {}
    for rank, machine in enumerate(machines):
        match = machine.host and existing and _existing_node(machine.host, existing, own, members)
        if match and existing:
            members.append(match)
            node = existing.nodes[match]
            if other := {k: v for k, v in machine.settings.items() if _plain(getattr(node, k)) != v}:
                imported.note(f"{match} is in cluster.toml already, and is left without {_inline(other)}.")
        # A training address is probably one of the nodes that are there under another name.
        elif machine.host and not (machine.as_master and len(known) >= len(machines)):
            table = _table(machine, own, imported)
            wanted = write.name_for("local" if table.get("local") else machine.host)
            members.append(write.unique_name(wanted, [*known, *nodes]))
            nodes[members[-1]] = table
        else:
            unnamed[rank] = machine
    if unnamed:
        _tell_of_unnamed(unnamed, len(machines), imported, can_go_on=bool(nodes or known))
    asked = {key: value for key, value in (("command", given.command), ("launcher", given.launcher)) if value}
    job: dict[str, Any] = {"command": None, **imported.job, **asked}
    everyone = [*known, *nodes]
    if not unnamed and members != everyone:
        job["nodes"] = members
    if job.get("min_nodes", 0) > len(job.get("nodes", everyone)):
        imported.drop(f"min_nodes = {job.pop('min_nodes')}", "there are fewer nodes so far")
    if not job["command"]:
        return Tables(nodes)
    return Tables(nodes, {_job_name(given.job, job["command"], existing): job})


def _with_hosts(imported: Imported, hosts: Sequence[str]) -> list[ImportedMachine]:
    """`hosts` fill in the unnamed machines if they are exactly those. Otherwise they are all the machines."""
    machines = imported.machines
    named = {bare_host(machine.host): machine for machine in machines if machine.host}
    known = [named.get(bare_host(host)) for host in hosts]
    if not any(known) and len(hosts) == sum(not machine.host for machine in machines):
        rest = iter(hosts)
        return [machine if machine.host else dataclasses.replace(machine, host=next(rest)) for machine in machines]
    if len(hosts) != len(machines) and not imported.is_count_open:
        imported.note(
            f"The input is for {plural(len(machines), 'machine')}, and the job runs on the {len(hosts)} of --hosts. "
            "That changes the total batch size."
        )
    # A host that the input names keeps its own settings. The others take those that are left, in order.
    spare = (machine for machine in machines if not any(machine is each for each in known))
    chosen = (machine or next(spare, None) or like(machines) for machine in known)
    return [ImportedMachine(host, machine.settings) for host, machine in zip(hosts, chosen, strict=True)]


def _is_here(host: str, own: Collection[str]) -> bool:
    return is_loopback(host) or host in own


def _existing_node(host: str, config: Config, own: Collection[str], used: Collection[str]) -> str | None:
    target = parse_target(host)
    for node in config.nodes.values():
        place = parse_target(node.target)
        is_same = target.host in (place.host, node.name, node.address) and target.port in (None, place.port)
        if node.name not in used and (is_same or (node.local and _is_here(host, own))):
            return node.name
    return None


def _table(machine: ImportedMachine, own: Collection[str], imported: Imported) -> dict[str, Any]:
    assert machine.host
    settings = dict(machine.settings)
    if not _is_here(machine.host, own):
        if machine.as_master:
            imported.note(f"{machine.host} is the master's address. If ssh needs a user or port, add it to `host`.")
        return {"host": machine.host, **settings}
    if folder := settings.pop("workdir", None):
        imported.drop(f"`cd {folder}`", "on this machine a job runs in the folder of cluster.toml")
    return {"local": True, **({} if is_loopback(machine.host) else {"host": machine.host}), **settings}


def _tell_of_unnamed(unnamed: dict[int, ImportedMachine], count: int, imported: Imported, can_go_on: bool) -> None:
    problem = f"The input is for {plural(count, 'machine')}, and does not name {len(unnamed)} of them."
    fix = f"Import it with --hosts {','.join(['HOST'] * min(len(unnamed), 8))}{',...' if len(unnamed) > 8 else ''}"
    if not can_go_on:
        raise UsageError(problem, f"{fix}, in rank order.")
    imported.note(f"{problem} The job runs on all nodes in cluster.toml; `rankdeck add HOST` adds any that is missing.")
    for rank, machine in unnamed.items():
        if machine.settings:
            imported.note(f"  The machine of rank {rank} had {_inline(machine.settings)}.")


def _plain(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def _inline(settings: dict[str, Any]) -> str:
    def written(value: object) -> str:
        return f"{{ {_inline(value)} }}" if isinstance(value, dict) else json.dumps(value, ensure_ascii=False)

    return ", ".join(f"{key} = {written(value)}" for key, value in settings.items())


def _job_name(name: str | None, command: str, existing: Config | None) -> str:
    taken = existing.jobs if existing else ()
    if name is not None:
        write.check_new_name(name, taken, "job")
        return name
    try:
        first, *rest = shlex.split(command)
    except ValueError:
        # The config's own check has the better message.
        first, rest = "", []
    script = rest[0].rpartition(".")[2] if first == "-m" and rest else PurePosixPath(first).stem
    return write.unique_name(script, taken, "train")
