"""What a sync has to tell the user."""

import collections
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..agent.sync.plan import Reason
from ..agent.sync.receive import NAMED_DIFFERENCES, Differences, Status
from ..findings import Finding, Severity
from ..runs.missing_input import line_to_add
from ..text import plural, size

LARGE_BYTES = 500 << 20
LARGE_COUNT = 20_000
_REASONS: dict[Reason, str] = {
    "edited": "changed on the node",
    "foreign": "not written by rankdeck",
    "in-the-way": "a link, file or folder of the node's is in its way",
    "deleted": "changed on the node, and no longer in the project",
    "unsteady": "changed here while it was being copied; sync again",
    "missing": "not on the node",
}


def _and_more(first: str, count: int) -> str:
    return f"{first} (and {count - 1:,} more)" if count > 1 else first


def _differs(node: str, severity: Severity, found: Differences, summary: str, fix: str) -> list[Finding]:
    named = list(found.named.items())[:NAMED_DIFFERENCES]
    if not named:
        return []
    lines = [f"{path}: {_REASONS[reason]}" for path, reason in named]
    if found.count > len(named):
        lines.append(f"and {found.count - len(named):,} more")
    subject = _and_more(named[0][0], found.count)
    return [Finding("code-differs", severity, node, summary.format(subject, node), "\n".join(lines), fix)]


def left_alone(node: str, status: Status) -> list[Finding]:
    summary = "{} differs on {} and was left alone."
    replace = f"`rankdeck sync --overwrite --nodes {node}` replaces it and keeps a backup."
    fetch = f"`rankdeck pull --nodes {node} PATH` fetches the node's version."
    output = "If it is a run's output, list it in .gitignore or in the job's `exclude`."
    return [
        *_differs(node, "error", status.sources, summary, f"{replace}\n{fetch}"),
        *_differs(node, "warning", status.others, summary, f"{output}\n{replace}"),
    ]


def input_left_alone(node: str, status: Status) -> list[Finding]:
    both = Differences(status.sources.count + status.others.count, status.sources.named | status.others.named)
    fix = f"`rankdeck sync --overwrite --nodes {node}` replaces it and keeps a backup."
    return _differs(node, "warning", both, "The input {} differs on {} and was left alone.", fix)


def not_synced(node: str, status: Status) -> list[Finding]:
    fix = f"Update the files on {node}, list them in the job's `exclude`, or remove `sync = false`."
    return [
        *_differs(node, "error", status.sources, "{} differs on {}, which has `sync = false`.", fix),
        *_differs(node, "warning", status.others, "{} is missing on {}, which has `sync = false`.", fix),
    ]


def spared(node: str, status: Status) -> list[Finding]:
    if not status.spared:
        return []
    subject = _and_more(status.first_spared, status.spared)
    return [
        Finding(
            "files-kept",
            "info",
            node,
            f"{subject} is no longer synced, and stays on {node}.",
            "A sync removes only what it wrote and you then deleted.",
            f"To remove it: rankdeck exec --nodes {node} -- rm -r PATH",
        )
    ]


def shared_stays_here(root: Path, shared: Iterable[str]) -> list[Finding]:
    here = [path for path in shared if (root / path).is_file() or any((root / path).glob("*"))]
    if not here:
        return []
    return [
        Finding(
            "shared-not-sent",
            "info",
            None,
            f"This machine's {', '.join(here)} is not sent: `shared` paths are copied only between nodes.",
            fix="To resume from it, copy it into one node's workdir with scp.",
        )
    ]


def code_in_shared(node: str | None, paths: Sequence[str]) -> list[Finding]:
    if not paths:
        return []
    summary = f"{_and_more(paths[0], len(paths))} lies under a `shared` path, which is never sent from this machine."
    fix = "Move it out of that path, or make `shared` name only where the script saves.\n"
    fix += "If an earlier run wrote it, delete it here or list it in .gitignore."
    return [Finding("code-in-shared", "error", node, summary, "The run would not use this machine's version.", fix)]


def dangling_links(node: str, dangling: Mapping[str, str]) -> list[Finding]:
    """Warn of links whose target the node lacks. `dangling` gives each link's target."""
    if not dangling:
        return []
    named = list(dangling)[:NAMED_DIFFERENCES]
    subject = _and_more(named[0], len(dangling))
    return [
        Finding(
            "link-dangles",
            "warning",
            node,
            f"{subject} links to something that is not sent, and that {node} lacks.",
            "\n".join(f"{path} -> {dangling[path]}" for path in named),
            f"To send what it points to, add to the job: {line_to_add(named)}",
        )
    ]


def folder_in_use(node: str, workdir: str, job: str, run: str) -> Finding:
    return Finding(
        "folder-in-use",
        "warning",
        node,
        f"This sync changes {workdir}, where {job} ({run}) is training.",
        "The run sees the new files in whatever it imports or opens from now on.",
        "To keep jobs apart, give each its own cluster.toml with another `name` or `workdir`.",
    )


def large_project(sizes: Mapping[str, int]) -> Finding | None:
    """A warning if `sizes`, the files about to be read or sent, are very big or very many."""
    total = sum(sizes.values())
    if total < LARGE_BYTES and len(sizes) < LARGE_COUNT:
        return None
    lines = [f"{size(count):>10}  {path}" for path, count in collections.Counter(sizes).most_common(5)]
    weights = collections.Counter[str]()
    for path, count in sizes.items():
        weights["".join(path.partition("/")[:2])] += count if total >= LARGE_BYTES else 1
    heaviest = weights.most_common(1)[0][0]
    if heaviest.endswith("/"):
        inside = [count for path, count in sizes.items() if path.startswith(heaviest)]
        lines.append(f"{size(sum(inside)):>10}  {heaviest} in all, {plural(len(inside), 'file')}")
    pattern = "/" + re.sub(r"[*?[\\]", r"\\\g<0>", heaviest)
    return Finding(
        "large-project",
        "warning",
        None,
        f"The project has {size(total)} in {plural(len(sizes), 'file')} to copy to each node.",
        "\n".join(lines),
        "List what the nodes do not need in .gitignore, or in the job: "
        f"exclude = [{json.dumps(pattern, ensure_ascii=False)}]",
    )
