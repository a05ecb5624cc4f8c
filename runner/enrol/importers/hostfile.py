"""Hostfiles: `host slots=2` for DeepSpeed and Open MPI, and `host:2` for MPICH."""

import re

from ...config.target import parse_target
from ...errors import UsageError
from ..write import is_address
from .model import MAX_PROCESSES, Imported, ImportedMachine, number

_SLOTS = ("slots", "slot", "count", "cpu")
_USER = ("user", "username", "user-name", "user_name")
_FORMATS = "import reads a hostfile (HOST slots=2, or HOST:2), an Accelerate config, or a launch script."


def read_hostfile(text: str, source: str) -> Imported:
    imported = Imported()
    counts: dict[str, list[int | None]] = {}
    for row, line in enumerate(text.split("\n"), 1):
        if words := re.sub(r"\s*=\s*", "=", re.split(r"#|//", line)[0]).replace("\u200b", "").split():
            host, slots = _entry(words, f"{source}, line {row}", imported)
            counts.setdefault(host, []).append(slots)
    for host, listed in counts.items():
        # A host that is listed twice gets two processes.
        slots = None if listed == [None] else sum(1 if count is None else count for count in listed)
        if slots == 0:
            imported.drop(host, "it has no slots")
        else:
            imported.machines.append(ImportedMachine(host, {"nproc": slots} if slots else {}))
    if not imported.machines:
        raise UsageError(f"{source} names no machine.", _FORMATS)
    return imported


def _entry(words: list[str], place: str, imported: Imported) -> tuple[str, int | None]:
    host, *options = words
    if not is_address(host.rpartition("@")[2]) and (parts := re.fullmatch(r"(.*\]|[^:]+):(\d+)((?::.*)?)", host)):
        has_slots = any(option.partition("=")[0].lower() in _SLOTS for option in options)
        if not has_slots and len(parts[2]) < 6 and (int(parts[2]) > MAX_PROCESSES or int(parts[2]) == 22):
            raise UsageError(
                f"{place}: in `{host}`, the number would count processes, but looks like a port.",
                f"Write `{parts[1]} slots=N port={parts[2]}`, or `{parts[1]} slots={parts[2]}`.",
            )
        host = parts[1]
        options += [f"{'port' if has_slots else 'slots'}={parts[2]}", *filter(None, parts[3].split(":"))]
    slots = user = port = None
    for option in options:
        key, equals, value = option.partition("=")
        if not equals:
            # Only the start is quoted: the line may be anything, a password too.
            raise UsageError(f"{place}: what follows `{host[:40]}` is not like slots=2.", _FORMATS)
        if key.lower() in _SLOTS:
            slots = number(value, f"{place}: the number of slots", 0, MAX_PROCESSES)
        elif key.lower() in _USER:
            user = value
        elif key.lower() == "port":
            port = number(value, f"{place}: the port", 1, 65535)
        else:
            imported.drop(f"{key[:40]}=", "only the host, user, port and slots have a meaning here")
    try:
        if "=" in host:
            raise ValueError("it does not start with a host")
        target = parse_target(f"{user}@{host}" if user else host)
    except ValueError as error:
        raise UsageError(f"{place}: {error}.", _FORMATS) from None
    name = f"[{target.host}]" if port and ":" in target.host else target.host
    return f"{target.user + '@' if target.user else ''}{name}{f':{port}' if port else ''}", slots
