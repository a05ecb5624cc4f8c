"""Turns the dependencies under [tool.poetry] into lines for pip."""

import re
from collections.abc import Iterator, Mapping
from typing import Any


def specifier(constraint: str) -> str:
    """Poetry's notation for versions in pip's. Alternatives (`||`) have no such form, so the last one is taken."""
    parts = re.findall(r"([\^~<>=!]*)\s*(\d[\w.*+!-]*)", constraint.rpartition("|")[2])
    return ",".join(_bounds(operator, version) for operator, version in parts)


def _bounds(operator: str, version: str) -> str:
    if operator not in ("^", "~"):
        return f"{operator if operator.strip('=') else '=='}{version}"
    release = [int(number) for number in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
    # ^ keeps the first number that is not 0, and ~ keeps the minor version.
    kept = next((at for at, number in enumerate(release) if number), len(release)) if operator == "^" else 1
    *same, raised = release[: kept + 1]
    return f">={version.partition('+')[0].removesuffix('.*')},<{'.'.join(map(str, [*same, raised + 1]))}"


def lines(dependencies: Mapping[str, Any], poetry: Mapping[str, Any]) -> Iterator[str]:
    """pip's lines for `dependencies`. `poetry` is the whole table, which has the addresses of the sources."""
    sources = {source["name"]: source.get("url") for source in poetry.get("source", ())}
    for name, value in dependencies.items():
        for entry in value if isinstance(value, list) else [value]:
            entry = entry if isinstance(entry, dict) else {"version": entry}
            if name == "python" or entry.get("platform", "linux") != "linux":
                continue
            if index := sources.get(entry.get("source")):
                yield f"--extra-index-url {index}"
            yield _line(name, entry)


def _line(name: str, entry: Mapping[str, Any]) -> str:
    extras = f"[{','.join(entry['extras'])}]" if entry.get("extras") else ""
    if path := entry.get("path"):
        path = path if path.startswith((".", "/")) else f"./{path}"
        return f"-e {path}{extras}" if entry.get("develop") else path + extras
    if git := entry.get("git"):
        address = re.sub(r"^(\w+@[\w.-]+):", r"ssh://\1/", git.removeprefix("git+"))
        revision = next((f"@{entry[key]}" for key in ("rev", "tag", "branch") if key in entry), "")
        folder = f"#subdirectory={entry['subdirectory']}" if "subdirectory" in entry else ""
        wanted = f" @ git+{address}{revision}{folder}"
    else:
        wanted = f" @ {entry['url']}" if "url" in entry else specifier(entry.get("version", ""))
    pythons = re.findall(r"([<>=!~]+)([^,]+)", specifier(entry.get("python", "")))
    markers = [f"python_version {operator} '{version}'" for operator, version in pythons]
    if "markers" in entry:
        markers.append(f"({entry['markers']})")
    return f"{name}{extras}{wanted} ; {' and '.join(markers)}" if markers else f"{name}{extras}{wanted}"
