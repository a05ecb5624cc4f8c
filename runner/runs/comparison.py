"""Runs side by side: the settings in which they differ, a number that each printed, and which is best."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..config.model import suggestion
from ..errors import UsageError
from ..nodes.cluster import Cluster
from . import progress_lines
from .last_progress import LastProgress, last_progress, read_tails
from .logs import LogLine
from .merged import Run, find_runs, gather_runs

_TAIL_SIZES = (16 << 10, 256 << 10, 4 << 20)
_LONGEST_LINE = 8000
_FLAG = re.compile(r"--?[A-Za-z_]")
_HIGHER_IS_BETTER = re.compile(
    r"(?:^|_)(?:acc|accuracy|top|f|auc|auroc|bleu|rougel?|map|m?iou|dice|psnr|ssim|r2|precision|recall|match|em"
    r"|reward|return|score|throughput|per_sec|per_second|s)\d*(?:_|$)"
)


@dataclass(frozen=True)
class Ranking:
    """`runs` are best first. The other fields go by a run's id: `values` are what the runs were ranked by."""

    runs: list[Run]
    progress: dict[str, LastProgress]
    values: dict[str, float | None]
    differing: dict[str, dict[str, str]]


def named_runs(cluster: Cluster, names: Sequence[str]) -> list[Run]:
    """The runs that `names` stand for, each once. A name may be a sweep's."""
    return list({run.id: run for name in names for run in find_runs(cluster, name)}.values())


async def runs_to_compare(cluster: Cluster, names: Sequence[str]) -> list[Run]:
    """The runs that `names` stand for. Without names, the newest sweep, or else all runs."""
    known = await gather_runs(cluster)
    if names:
        return named_runs(cluster, names)
    sweep = next((run.label.sweep for run in known if run.label.sweep), None)
    return [run for run in known if run.label.sweep == sweep]


async def rank_runs(cluster: Cluster, runs: Sequence[Run], by: str = "loss", highest: bool | None = None) -> Ranking:
    """Order `runs` by the last number that each printed under the name `by`."""
    progress = await last_progress(cluster, runs)
    values = {run.id: progress[run.id].loss for run in runs} if by == "loss" else await results(cluster, runs, by)
    return Ranking(best_first(runs, values, by, highest), progress, values, differing_settings(runs))


def differing_settings(runs: Sequence[Run]) -> dict[str, dict[str, str]]:
    """Each run's settings, by its id, without those that all of `runs` have alike."""
    sweeps = {run.label.sweep for run in runs}
    one_sweep = len(sweeps) == 1 and None not in sweeps
    settings = {run.id: dict(run.label.settings) if one_sweep else _settings(run) for run in runs}
    # Edits between two commits show only in the frozen code.
    if len({run.label.code for run in runs} - {None}) > 1 and len({run.label.commit for run in runs}) == 1:
        for run in (run for run in runs if run.label.code):
            settings[run.id]["code"] = str(run.label.code)[:7]
    names = {name for own in settings.values() for name in own}
    alike = {name for name in names if len({own.get(name) for own in settings.values()}) == 1}
    return {run: {name: own[name] for name in own if name not in alike} for run, own in settings.items()}


def _settings(run: Run) -> dict[str, str]:
    label = run.label
    commit = {"commit": label.commit[:7] + ("+" if label.dirty else "")} if label.commit else {}
    return {"job": run.job, **command_settings(run.settings.command), **label.settings, **commit}


def command_settings(command: Sequence[str]) -> dict[str, str]:
    """The `--name value`, `--name=value` and `name=value` of a command. Its other words are `command`."""
    values: dict[str, list[str]] = {"command": []}
    current = values["command"]
    for word in command:
        name, equals, value = word.partition("=")
        if (_FLAG.match(word) and word != "-m") or (equals and re.fullmatch(r"[+\w.]+", name)):
            # Of a repeated flag, the last counts.
            values[name.lstrip("-+")] = taken = [value] if equals else []
            current = values["command"] if equals else taken
        else:
            current.append(word)
    return {name: " ".join(words) if words else "yes" for name, words in values.items()}


def highest_is_best(by: str) -> bool:
    name = _plain(by)
    return not re.search("loss|err", name) and bool(_HIGHER_IS_BETTER.search(name))


def best_first(
    runs: Sequence[Run], values: Mapping[str, float | None], by: str = "loss", highest: bool | None = None
) -> list[Run]:
    """`runs` in the order of their `values`, with those that have none last. `highest` overrides what `by` suggests."""
    sign = -1 if (highest_is_best(by) if highest is None else highest) else 1
    return sorted(runs, key=lambda run: (values.get(run.id) is None, sign * (values.get(run.id) or 0), run.created))


async def results(cluster: Cluster, runs: Sequence[Run], by: str) -> dict[str, float | None]:
    """The last number that each run printed under the name `by`. Raises if they print numbers, but none so named."""
    values: dict[str, float | None] = dict.fromkeys(run.id for run in runs)
    names: set[str] = set()
    for size in _TAIL_SIZES:
        lines, cut = await read_tails(cluster, runs, size)
        values |= {run.id: last_number(lines[run.id], by) for run in runs}
        if size == _TAIL_SIZES[0]:
            names = {name.split()[-1] for tail in lines.values() for _, name, _ in _numbers(tail, by)}
        runs = [run for run in runs if run.id in cut and values[run.id] is None]
    if names and all(value is None for value in values.values()):
        raise UsageError(f"None of these runs has printed a number named `{by}`.", suggestion(by, sorted(names)[:40]))
    return {run: value if value is not None and math.isfinite(value) else None for run, value in values.items()}


def last_number(lines: Sequence[LogLine], by: str) -> float | None:
    """The lowest rank's last number named `by`. `val acc` counts for `acc` only where nothing is plain `acc`."""
    wanted, found = _plain(by), {}
    for rank, name, value in _numbers(lines, by):
        words = name.split()
        for start in range(len(words)):
            if _plain(" ".join(words[start:])) == wanted:
                qualified = start > 0 and words[start - 1] in ("train", "val", "valid", "eval", "test", "best")
                found[qualified, rank] = value
    return found[min(found)] if found else None


def _numbers(lines: Sequence[LogLine], by: str) -> Iterator[tuple[int, str, float]]:
    """The rank, name and value of each named number. After the name `by`, a bare whole number counts too."""
    bare = re.compile(rf"(?<={re.escape(by.lower())}) +(?=-?\d)")
    columns: list[str] = []
    for line in lines:
        if line.rank is not None:
            text = line.text[:_LONGEST_LINE].lower()
            columns = progress_lines.table_columns(text) or columns
            text = progress_lines.with_names(text, columns) if columns else text
            yield from (
                (line.rank, name, value) for name, value, _ in progress_lines.named_numbers(bare.sub("=", text))
            )


def _plain(name: str) -> str:
    """One spelling for `eval_loss`, `eval/loss` and `Eval Loss`."""
    return "_".join(re.findall(r"[a-z0-9]+", name.lower()))
