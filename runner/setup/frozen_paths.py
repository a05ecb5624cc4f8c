"""Mends the `name @ file://...` lines that `pip freeze` writes, whose paths no other machine has."""

import re
from pathlib import Path
from urllib.parse import unquote

from ..config.requirements import RequirementList, parse_requirement

_FILE = re.compile(r"(?:(?P<name>[\w.\[\],-]+) ?@ ?|(?P<editable>-e )?)file://(?P<path>[^\s#]+)\S*(?P<rest>.*)")
# conda builds each package in NAME_TIMESTAMP/work.
_CONDA_BUILD = re.compile(r"_\d{10,13}/work\b|/(feedstock_root|croots?[\w-]*|conda-bld|rattler-build[\w-]*)/")
_ONLY_IN_CONDA = re.compile(r"(ana)?conda(-.*)?|libmambapy|menuinst|navigator-updater|mkl-(fft|random|service)")
_WHEEL_VERSION = re.compile(r"/[\w.]+-(\d[\w.]*)-[^/]+\.whl$")


def mend_frozen_paths(listing: RequirementList, root: Path) -> list[str]:
    """Changes `listing`, and returns notes that say how. `root` is the project's folder."""
    lines, by_name, dropped, foreign = list[str](), list[str](), list[str](), list[str]()
    for line in listing.requirements:
        if not (found := _FILE.fullmatch(line)) or "${" in line:
            lines.append(line)
            continue
        path, named = Path(unquote(found["path"])), parse_requirement(found["name"] or "")
        if path.is_relative_to(root):
            listing.uses_project = True
            extras = f"[{','.join(sorted(named.extras))}]" if named and named.extras else ""
            inner = "" if path == root else path.relative_to(root)
            lines.append(f"{found['editable'] or ''}./{inner}{extras}{found['rest']}")
        elif not (named and _CONDA_BUILD.search(found["path"])):
            # The index's package of that name may be a stranger's, so it is no substitute.
            foreign.append(found["name"] or path.name)
            lines.append(line)
        elif _ONLY_IN_CONDA.fullmatch(named.name):
            dropped.append(named.name)
        else:
            version = _WHEEL_VERSION.search(found["path"])
            by_name.append(named.name)
            lines.append(f"{named}=={version[1]}{found['rest']}" if version else f"{named}{found['rest']}")
    listing.requirements = lines
    notes = (
        (
            by_name,
            "`pip freeze` wrote conda's build folders (file://) in place of versions, so these come from the index: "
            "{}. `pip list --format=freeze` writes the versions.",
        ),
        (dropped, "Left out of what `pip freeze` wrote, as they are conda's own: {}."),
        (foreign, "These come from file:// paths outside the project, which every node must have: {}."),
    )
    return [text.format(", ".join(names)) for names, text in notes if names]
