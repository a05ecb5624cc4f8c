"""Turns `NAME=A,B` into the settings and the command of each run of a sweep."""

import csv
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..agent.machine.facts.script import read_script
from ..agent.model.layout import PLACEHOLDERS
from ..errors import UsageError

MOST_RUNS = 1000
"""In one sweep, and waiting in one project."""
_EXAMPLE = "Write it like --sweep lr=1e-4,3e-4."
_PLAIN_NAME = re.compile(r"\w[\w.-]*")
_OVERRIDE = re.compile(r"(\+{0,2}\w[\w./@-]*)=")
_TAKE_OVERRIDES = ("llamafactory-cli", "lmf")


def combinations(axes: Sequence[str]) -> list[dict[str, str]]:
    """Every choice of one value from each axis. The last axis changes fastest."""
    values: dict[str, list[str]] = {}
    for axis in axes:
        name, listed = _parse(axis)
        if name in values:
            raise UsageError(f"The sweep names `{name}` twice.", "Give all its values at once, with commas between.")
        values[name] = listed
    if (count := math.prod(map(len, values.values()))) > MOST_RUNS:
        amount = f"{count:,}" if count < 10**12 else "over a trillion"
        raise UsageError(f"That sweep has {amount} runs, and the limit is {MOST_RUNS:,}.", "Try fewer values.")
    return [dict(zip(values, choice, strict=True)) for choice in itertools.product(*values.values())]


def _parse(axis: str) -> tuple[str, list[str]]:
    name, equals, text = axis.partition("=")
    name = name.strip().removeprefix("--")
    if not equals or not _OVERRIDE.fullmatch(f"{name}="):
        raise UsageError(f"`{axis[:80]}` is not a name with values.", _EXAMPLE)
    if name in PLACEHOLDERS:
        raise UsageError(f"rankdeck fills in {{{{{name}}}}} itself.", "Give the setting another name.")
    try:
        values = [value.strip() for value in next(csv.reader([text], skipinitialspace=True, strict=True))]
    except csv.Error as error:
        fix = 'Put double quotes around a value that has a comma: --sweep \'betas="0.9,0.95","0.9,0.99"\''
        raise UsageError(f"The values of `{name}` cannot be read: {error}.", fix) from None
    if not values or "" in values:
        raise UsageError(f"The sweep has an empty value for `{name}`.", _EXAMPLE)
    if len(set(values)) < len(values):
        raise UsageError(f"The sweep has a value of `{name}` twice.", "To repeat a run, sweep over a seed too.")
    return name, values


def commands(command: Sequence[str], runs: Sequence[Mapping[str, str]], root: Path) -> list[tuple[str, ...]]:
    """The command of each run, given its settings. The script in `root` is read to see if it uses Hydra."""
    script = read_script(str(root), tuple(command), follow=False) if any(runs) else None
    uses_hydra = bool(script and "hydra" in (*script.required, *script.optional))
    # LLaMA-Factory and others take overrides in Hydra's form too.
    only_overrides = any(map(_OVERRIDE.match, command[1:])) and not any(word.startswith("--") for word in command)
    overrides = uses_hydra or only_overrides or command[0] in _TAKE_OVERRIDES
    return [filled(command, settings, overrides) for settings in runs]


def filled(command: Sequence[str], settings: Mapping[str, str], overrides: bool = False) -> tuple[str, ...]:
    """`command` with each `{{NAME}}` replaced. A setting that it does not name is appended as `--NAME=VALUE`.

    With `overrides`, it is written `NAME=VALUE` instead, and replaces an override of that name.
    """
    named: set[str] = set()

    def value(found: re.Match[str]) -> str:
        named.add(found[1])
        return settings.get(found[1], found[0])

    words = [re.sub(r"\{\{([\w.-]+)\}\}", value, word) for word in command]
    for name, text in settings.items():
        if name in named:
            continue
        if overrides or not _PLAIN_NAME.fullmatch(name):
            _override(words, name, text)
        else:
            words.append(f"--{name}={text}")
    return tuple(words)


def _override(words: list[str], name: str, text: str) -> None:
    found = {at: match[1] for at, word in enumerate(words) if at and (match := _OVERRIDE.match(word))}
    if same := [at for at, key in found.items() if key.lstrip("+") == name.lstrip("+")]:
        words[same[-1]] = f"{found[same[-1]]}={text}"
    else:
        # Hydra refuses overrides that one of its flags separates.
        words.insert(max(found, default=len(words)) + 1, f"{name}={text}")
