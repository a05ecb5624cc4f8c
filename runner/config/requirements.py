"""Reads pip's requirements format, following its includes, so that a node needs none of the files."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..errors import UsageError
from .text_files import read_text

_INCLUDE = re.compile(r"(?:(-r|--requirement)|-c|--constraint)[\s=]*(.+)")
_PLACE_OPTION = re.compile(r"(?:-e|--editable|-f|--find-links)[\s=]*(.+)")
_URL = re.compile(r"[\w+.-]+://")
_LOCAL = re.compile(r"\.|/|[\w.-]+/|[^\s:]+\.(whl|zip|tar\.gz)$")
_WHEEL = re.compile(r"(?:\S*/)?([A-Za-z0-9][\w.]*)-[^\s/]+\.whl(?:[#;]\S*)?(?:\s|$)")


@dataclass
class RequirementList:
    """Lines for pip. `uses_project` says that some hold paths, which start at the project's folder."""

    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    uses_project: bool = False

    def packages(self) -> list[Requirement]:
        """The requirements that start with a package's name, and so not bare paths or addresses."""
        named = (line for line in self.requirements if not _WHEEL.match(line))
        return list(filter(None, map(parse_requirement, named)))


def parse_requirement(line: str) -> Requirement | None:
    """The package that a line asks for, with its name normalised.

    None for an option, and for a path or an address other than a wheel's.
    """
    wheel = _WHEEL.match(line)
    try:
        requirement = Requirement(wheel[1] if wheel else re.split(r"\s--", line)[0])
    except InvalidRequirement:
        return None
    requirement.url = line if wheel else requirement.url
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def read_requirements(path: Path) -> RequirementList:
    listing = RequirementList()
    add_lines(listing, read_text(path).split("\n"), path)
    return listing


def add_lines(
    listing: RequirementList, lines: Iterable[str], path: Path, constrain: bool = False, above: tuple[Path, ...] = ()
) -> None:
    """Adds `lines` and the files that they include. `path` holds the lines, and the files `above` include it."""
    for line in _logical(lines):
        if (include := _INCLUDE.fullmatch(line)) and not _URL.match(include[2]):
            named = include[2].strip("'\"").removeprefix("file:").replace("\0", "")
            other = Path(os.path.realpath(path.parent / named))
            if other in (*above, path.resolve()):
                raise UsageError(f"{path} includes {other}, which leads back to it.", "Remove one of the two lines.")
            add_lines(listing, read_text(other).split("\n"), other, not include[1], (*above, path.resolve()))
            continue
        option = _PLACE_OPTION.fullmatch(line)
        if not _URL.search(option[1]) if option else _LOCAL.match(line):
            listing.uses_project = True
        elif not (line.startswith("-") or _URL.match(line) or "${" in line or parse_requirement(line)):
            raise UsageError(
                f"{path}: `{line[:80]}` is not a requirement.", "Write one to a line, such as numpy or numpy>=2."
            )
        (listing.constraints if constrain else listing.requirements).append(line)


def _logical(lines: Iterable[str]) -> list[str]:
    uncommented = (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)
    joined = "\n".join(uncommented).replace("\\\n", " ")
    return [" ".join(line.split()) for line in joined.split("\n") if line.strip()]
