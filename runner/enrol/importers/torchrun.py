"""The torchrun lines that a user types on each machine."""

import posixpath
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from ...errors import UsageError
from ..write import is_address
from .expansions import from_project
from .model import (
    MAX_PROCESSES,
    Imported,
    ImportedMachine,
    bare_host,
    is_loopback,
    like,
    machine_count,
    number,
    take_port,
)
from .other_launchers import as_torchrun
from .session import Launch, ShellSession
from .shell import UNKNOWN, shown
from .variables import take_variables

# rankdeck has its own rendezvous, logs and supervision.
_NEEDLESS = {"rdzv-backend", "rdzv-id", "rdzv-conf", "log-dir", "redirects", "tee", "local-ranks-filter", "logs-specs"}
_NEEDLESS |= {"role", "duplicate-stdout-filters", "duplicate-stderr-filters", "event-log-handler", "monitor-interval"}
_NEEDLESS |= {"start-method", "run-path", "signals-to-handle", "shutdown-timeout", "numa-binding", "virtual-local-rank"}
_SWITCHES = ("standalone", "module", "no-python", "run-path", "virtual-local-rank", "use-env")
_USED = ("nnodes", "nproc-per-node", "node-rank", "master-addr", "master-port", "rdzv-endpoint", "local-addr")
_FLAGS = {*_NEEDLESS, *_SWITCHES, *_USED, "max-restarts"}
_SHORT = {"-m": "--module", "-r": "--redirects", "-t": "--tee"}
_SECRET_FLAG = re.compile(r"--(token|[\w-]*((hf|hub|auth|access|api|wandb)[-_]?(token|key)|password|secret))(=|$)")


@dataclass(frozen=True)
class TorchrunLine:
    """A parsed launch. `flags` are spelt with dashes; one whose value only a shell could fill in is in `unknown`."""

    launch: Launch
    flags: dict[str, str]
    unknown: set[str]
    command: list[str]

    def count(self, flag: str, least: int, most: int) -> int | None:
        what = f"{self.launch.place}: --{flag}"
        return number(self.flags[flag], what, least, most) if flag in self.flags else None

    @property
    def nodes(self) -> tuple[int, int] | None:
        """The least and the most."""
        if "nnodes" in self.unknown:
            return None
        least, _, most = self.flags.get("nnodes", "1").partition(":")
        what = f"{self.launch.place}: --nnodes"
        return machine_count(least, what), machine_count(most or least, what)

    @property
    def master(self) -> tuple[str | None, str | None]:
        """Its host and port."""
        if endpoint := re.fullmatch(r"\[?(.+?)\]?(?::(\d+))?", self.flags.get("rdzv-endpoint", "")):
            return endpoint[1], endpoint[2]
        env = {name: value for name, value in self.launch.env.items() if UNKNOWN not in value}
        host = self.flags.get("master-addr") or env.get("MASTER_ADDR")
        return host or None, self.flags.get("master-port") or env.get("MASTER_PORT")


def read_torchrun(text: str, source: str, root: Path) -> Imported:
    """Reads the first launch in a script or a transcript. `root` is the project's folder."""
    imported = Imported()
    own = Path(source).resolve()
    session = ShellSession(source, str(own.relative_to(root)) if own.is_relative_to(root) else own.name, imported)
    session.read(text)
    if not (launches := session.launches or session.bare[-1:]):
        raise UsageError(
            f"{source} has no line that starts torchrun, accelerate launch or deepspeed.",
            "Paste the command itself, with its exports.",
        )
    rewritten = [line for launch in launches for line in as_torchrun(launch, root, imported)]
    by_rank, count = _place(list(map(_parse, rewritten)), imported)
    lines = [by_rank[rank] for rank in sorted(by_rank)]
    imported.job["command"] = shlex.join(_command(by_rank, imported))
    keys = dict(zip(sorted(by_rank), take_variables([line.launch.env for line in lines], imported), strict=True))
    given = {
        rank: ImportedMachine(
            line.launch.context.host, {**line.launch.context.settings, **_node_keys(line, imported), **keys[rank]}
        )
        for rank, line in by_rank.items()
    }
    imported.machines = [given.get(rank) or like(list(given.values())) for rank in range(count)]
    _find_master(lines, imported)
    _job_keys(lines, imported)
    return imported


def _parse(launch: Launch) -> TorchrunLine:
    flags = {name[4:].lower().replace("_", "-"): value for name, value in launch.env.items() if name[:4] == "PET_"}
    arguments, index = launch.arguments, 0
    while index < len(arguments) and arguments[index].startswith("-"):
        written, equals, value = arguments[index].partition("=")
        index += 1
        if written == "--":
            break
        name = _SHORT.get(written, written).removeprefix("--").replace("_", "-")
        # torchrun takes the start of a flag for the whole.
        matches = [name] if name in _FLAGS else [flag for flag in _FLAGS if flag.startswith(name)]
        if len(matches) != 1:
            raise UsageError(
                f"{launch.place}: {shown(written)[:40]} is not a flag of torchrun.",
                "Check its spelling. The script's own flags follow the script.",
            )
        if not equals and matches[0] not in _SWITCHES:
            value, index = "".join(arguments[index : index + 1]), index + 1
        flags[matches[0]] = value
    if index >= len(arguments):
        raise UsageError(
            f"{launch.place}: {launch.program} is given no script.", "End a line that goes on with a backslash."
        )
    if UNKNOWN in arguments[index]:
        raise UsageError(
            f"{launch.place}: {arguments[index].split(UNKNOWN)[1][:40]} is not set in the input.",
            "Paste the line that sets it too, or write its value in its place.",
        )
    # A `$` that is still there was escaped, for a shell further on.
    unknown = {flag for flag, value in flags.items() if UNKNOWN in value or "$" in value}
    script, *rest = launch.templates[index:]
    # torchrun's parser takes a `--` straight after the script for itself.
    command = [script, *(rest[1:] if rest[:1] == ["--"] else rest)]
    if "module" in flags:
        command.insert(0, "-m")
    elif "no-python" in flags and "/" not in script and script.endswith((".sh", ".py")):
        command[0] = f"./{script}"
    return TorchrunLine(launch, {flag: value for flag, value in flags.items() if flag not in unknown}, unknown, command)


def _place(lines: list[TorchrunLine], imported: Imported) -> tuple[dict[int, TorchrunLine], int]:
    """The lines of the first launch by their node's rank, and how many nodes it has."""
    first = lines[0]
    least, most = first.nodes or (2, max(2, len(lines)))
    ranks = [line.count("node-rank", 0, 1023) for line in lines]
    if first.nodes and (ranks[0] or 0) >= most:
        raise UsageError(
            f"{first.launch.place}: --node-rank {ranks[0]} does not fit --nnodes {most}.", "Ranks count from 0."
        )
    by_rank: dict[int, TorchrunLine] = {}
    for line, rank in zip(lines, ranks, strict=True):
        if rank is None or (rank in by_rank and line.flags.get("rdzv-backend") == "c10d"):
            rank = next(free for free in range(len(lines) + 1) if free not in by_rank)
        host = line.launch.context.host
        is_repeat = rank in by_rank or (line.nodes and rank >= most) or line.nodes != first.nodes
        if is_repeat or (host and ranks == [None] * len(ranks) and host in _hosts(by_rank)):
            imported.drop(f"the launch at {line.launch.place}", "it is not a part of the first; import it by itself")
        else:
            by_rank[rank] = line
    imported.is_count_open = not first.nodes
    count = max(most if first.nodes and least == most else least, max(by_rank) + 1)
    if first.nodes and least < most:
        imported.job["min_nodes"] = least
    return by_rank, count


def _hosts(by_rank: dict[int, TorchrunLine]) -> list[str | None]:
    return [line.launch.context.host for line in by_rank.values()]


def _command(by_rank: dict[int, TorchrunLine], imported: Imported) -> list[str]:
    commands = {rank: _templated(by_rank[rank], rank, imported) for rank in sorted(by_rank)}
    first, *others = commands.values()
    folder = from_project("".join(by_rank[min(by_rank)].launch.context.variables.get("PWD", ".")))
    if folder != ".":
        imported.note(f"The launch ran in {folder}, and a job runs in the project's folder. Check the command's paths.")
        if first[0] != "-m" and not first[0].startswith(("/", "~", f"{folder}/")):
            first = [posixpath.normpath(f"{folder}/{first[0]}"), *first[1:]]
    if any(other != commands[min(commands)] for other in others):
        imported.note("The lines differ in the script or its arguments. A job has one command: the first node's.")
    return first


def _templated(line: TorchrunLine, rank: int, imported: Imported) -> list[str]:
    """The script's own copies of torchrun's values become placeholders, and its secrets go."""
    host, port = line.master
    own = {"node_rank": str(rank), "master_addr": host, "master_port": port, "nnodes": line.flags.get("nnodes")}
    words, command = list(line.command), list[str]()
    while words:
        word = words.pop(0)
        flag, equals, value = word.partition("=")
        # Lightning and Hydra have it in a section, as in trainer.num_nodes=4.
        name = re.sub(r"^num_(nodes|machines)$", "nnodes", flag.rpartition(".")[2].lstrip("-+").replace("-", "_"))
        if _SECRET_FLAG.match(word) and command:
            del words[: bool(not equals and words and not words[0].startswith("--"))]
            imported.drop(f"the argument {shown(flag)}", "every user can read arguments; use a variable in `pass_env`")
        elif word in (f"{UNKNOWN}$@{UNKNOWN}", f"{UNKNOWN}$*{UNKNOWN}"):
            imported.drop("$@", "`rankdeck run -- ARGS` appends arguments")
        elif (equals or flag.startswith("--")) and own.get(name) == (value if equals else "".join(words[:1])):
            placeholder = f"{{{{{name}}}}}"
            command += [f"{flag}={placeholder}"] if equals else [flag, placeholder]
            del words[: not equals]
        else:
            if UNKNOWN in word or re.match(r"([\w-]+=)?~/", word):
                unknown = word.split(UNKNOWN)[1] if UNKNOWN in word else "~"
                imported.note(f"The command holds {unknown[:40]}, which no shell will fill in. Write it out there.")
            command.append(shown(word))
    return command


def _node_keys(line: TorchrunLine, imported: Imported) -> dict[str, object]:
    keys: dict[str, object] = {}
    if "nproc-per-node" in line.unknown or line.flags.get("nproc-per-node") in ("gpu", "auto", "cpu", "xpu"):
        imported.note("The launch has no plain number of processes. Without `nproc`, a node gets one for each GPU.")
    else:
        keys["nproc"] = line.count("nproc-per-node", 1, MAX_PROCESSES) or 1
    if is_address(address := line.flags.get("local-addr", "")) and not is_loopback(address):
        keys["address"] = address
    elif address:
        imported.needless.append("--local-addr")
    return keys


def _find_master(lines: list[TorchrunLine], imported: Imported) -> None:
    machines = imported.machines
    hosts = [host for host, _ in (line.master for line in lines) if host]
    master = next((host for host in hosts if not is_loopback(host)), None)
    # Only lines that all name this machine as master can all have run on it.
    if len(machines) == 1 or (not master and len(hosts) == len(machines)):
        for machine in machines:
            machine.host = machine.host or "local"
        return
    for machine in machines:
        machine.host = machine.host or machine.settings.get("address")
    if master and not machines[0].host and master not in (bare_host(machine.host) for machine in machines):
        machines[0].host, machines[0].as_master = master, True


def _job_keys(lines: list[TorchrunLine], imported: Imported) -> None:
    first = lines[0]
    if port := first.master[1]:
        take_port(imported, port, f"{first.launch.place}: the port")
    if restarts := first.count("max-restarts", 0, 10_000):
        imported.job["restarts"] = restarts
    if "no-python" in first.flags:
        imported.job["launcher"] = "env"
    for line in lines:
        imported.needless += [f"--{flag}" for flag in sorted(_NEEDLESS & {*line.flags, *line.unknown})]
        if line.launch.program == "torch.distributed.launch" and "use-env" not in line.flags:
            imported.note("torch.distributed.launch passed --local-rank. The script must now read LOCAL_RANK.")
