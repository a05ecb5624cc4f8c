"""Turns `NAME=A,B` into the settings and the command of each run of a sweep. Pure."""

import csv
import itertools
import math
import re
from collections.abc import Mapping, Sequence

from ..agent.model.layout import PLACEHOLDERS
from ..errors import UsageError

MOST_RUNS = 1000
"""In one sweep, and waiting in one project."""
_EXAMPLE = "Write it like --sweep lr=1e-4,3e-4."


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
    if not equals or not re.fullmatch(r"\w[\w.-]*", name):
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


def filled(command: Sequence[str], settings: Mapping[str, str]) -> tuple[str, ...]:
    """`command` with each `{{NAME}}` replaced. A setting that it does not name is appended as `--NAME=VALUE`."""
    named: set[str] = set()

    def value(found: re.Match[str]) -> str:
        named.add(found[1])
        return settings.get(found[1], found[0])

    words = [re.sub(r"\{\{([\w.-]+)\}\}", value, word) for word in command]
    return (*words, *(f"--{name}={text}" for name, text in settings.items() if name not in named))
