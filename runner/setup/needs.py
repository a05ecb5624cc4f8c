"""What a project needs installed: from its own file, and the built-in trainer's where a job runs that."""

import dataclasses
import importlib.metadata
import re
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from ..config import Config
from ..config.model import TRAINER_MODULE
from ..config.requirements import RequirementList, add_lines, parse_requirement, read_requirements
from ..doctor.torch_choice import FLAVOUR, Pin
from ..errors import UsageError
from .conda_file import CondaFile, read_conda_file, read_conda_list
from .package_files import is_package_file, read_package
from .special_lines import extension_notes, mend_frozen_paths

FILES = ("requirements.txt", "pyproject.toml", "environment.yml", "environment.yaml", "setup.py", "setup.cfg")
TRAINER_PYTHON = ">=3.11"
_NEED_TRAINER_PYTHON = ("transformers", "peft")
_FAMILY = ("torch", "torchvision", "torchaudio")
# Other projects copy the /whl/cu121 layout for their own wheels, and those indexes must stay.
_TORCH_INDEX = re.compile(r"(?:--(?:extra-)?index-url[\s=]|-i\s*)\S*torch\S*/whl/([\w./]+?)/?$")
_THE_PROJECT = re.compile(r"((-e|--editable)[\s=]*)?\./?(?:\[(?P<extras>.*)\])?")
# What `pip freeze` lists beside torch. They belong to one build, and another brings its own.
_TORCH_LIBRARY = re.compile(
    r"triton|cuda-(toolkit|bindings)|nvidia-(cublas|cuda|cudnn|cufft|cufile|curand|cusolver|cusparse|nccl|nv).*"
)


@dataclass(frozen=True)
class Needs:
    """What every node must have. `pin` is None where the project's own choice of torch cannot be checked."""

    source: str
    listing: RequirementList
    python: SpecifierSet = field(default_factory=SpecifierSet)
    conda: CondaFile | None = None
    pin: Pin | None = field(default_factory=Pin)
    has_trainer: bool = False
    notes: tuple[str, ...] = ()


def find_needs(config: Config, file: Path | None = None, override: Pin | None = None) -> Needs:
    """Reads `file`, or else the first of FILES that lists anything. `override` replaces the project's torch."""
    candidates = [file] if file else [path for name in FILES if (path := config.root / name).is_file()]
    needs = next(filter(None, map(_read, candidates)), None)
    if file and not needs:
        raise UsageError(f"{file} lists no dependencies.", "Name them as `dependencies` under [project].")
    trainers = [job.command for job in config.jobs.values() if job.command[:2] == ("-m", TRAINER_MODULE)]
    if needs:
        needs = _with_notes(needs, mend_frozen_paths(needs.listing, config.root))
        needs = _with_own_torch(needs, config.root)
    if not needs or trainers:
        needs = _with_trainer(needs, trainers)
    if not _is_locked(needs.listing):
        needs.listing.requirements.append("torch")
        needs = _with_notes(needs, extension_notes(needs.listing.requirements))
    return _with_pin(needs, override)


def _with_notes(needs: Needs, notes: list[str]) -> Needs:
    return dataclasses.replace(needs, notes=(*needs.notes, *notes))


def _read(path: Path) -> Needs | None:
    if is_package_file(path):
        return _read_package(path)
    if conda := read_conda_file(path) if path.suffix.lower() in (".yml", ".yaml") else read_conda_list(path):
        return Needs(path.name, conda.listing, SpecifierSet(conda.python or ""), conda, notes=conda.notes)
    listing = read_requirements(path)
    return Needs(path.name, listing, notes=() if listing.requirements else (f"{path.name} lists no package.",))


def _read_package(path: Path) -> Needs | None:
    """The project's dependencies, with its extras for training. None for a file that only configures tools."""
    package, listing = read_package(path), RequirementList()
    lines, used = package.with_extras(package.training_extras())
    add_lines(listing, [*lines, "-e ."] if package.must_install else lines, path)
    notes = [f"With these extras or groups of {path.name}: {', '.join(used)}."] if used else []
    if others := [name for name in package.extras if name not in used]:
        notes.append(f"Left out of {path.name}: {', '.join(others)}. To choose, list `-e .[NAME]` in requirements.txt.")
    if not listing.requirements and not others:
        return None
    # A file with nothing but optional lists yields to one that lists what is needed.
    if not listing.requirements and any((path.parent / name).is_file() for name in FILES if name != path.name):
        return None
    return Needs(path.name, listing, package.python, notes=(*notes, *package.notes))


def _with_own_torch(needs: Needs, root: Path) -> Needs:
    """Adds the project's own pin of torch, where `-e .` would bring that along with its other dependencies."""
    if not (itself := next(filter(None, map(_THE_PROJECT.fullmatch, needs.listing.requirements)), None)):
        return needs
    for path in (root / name for name in FILES if name != needs.source):
        if is_package_file(path) and path.is_file():
            package, own = read_package(path), RequirementList()
            add_lines(own, package.with_extras(re.findall(r"[\w.-]+", itself["extras"] or ""))[0], path)
            needs.listing.requirements += [line for line in own.requirements if _name(line) in _FAMILY]
            needs = dataclasses.replace(needs, python=needs.python & package.python)
    return needs


def _name(line: str) -> str:
    return requirement.name if (requirement := parse_requirement(line)) else ""


def _with_trainer(needs: Needs | None, commands: list[tuple[str, ...]]) -> Needs:
    text = "\n".join(" ".join(command) for command in commands)
    extras = ["train", "quant"] if "--load-in-4bit" in text else ["train"]
    uses_transformers = set(re.findall(r"--model[ =](\S+)", text)) - {"simple_cnn"}
    lines = ["numpy"]
    for requirement in map(Requirement, importlib.metadata.requires("rankdeck") or ()):
        marker = requirement.marker
        if marker and "extra" in str(marker) and any(marker.evaluate({"extra": extra}) for extra in extras):
            is_optional = requirement.name in _NEED_TRAINER_PYTHON and not uses_transformers
            line = f"{requirement.name}{requirement.specifier}"
            lines.append(f"{line}; python_version >= '3.11'" if is_optional else line)
    source = f"{needs.source} and the built-in trainer" if needs else "the built-in trainer"
    needs = needs or Needs("", RequirementList())
    if _is_locked(needs.listing):
        return needs
    own = set(map(_name, needs.listing.requirements))
    needs.listing.requirements += [line for line in lines if _name(line) not in own]
    python = needs.python & TRAINER_PYTHON if uses_transformers else needs.python
    return dataclasses.replace(needs, source=source, python=python, has_trainer=True)


def _is_locked(listing: RequirementList) -> bool:
    """Whether it has hashes: pip then takes no requirement or constraint that lacks one."""
    return any("--hash" in line for line in listing.requirements)


def _with_pin(needs: Needs, override: Pin | None) -> Needs:
    """Moves all that the lines say of torch's build into the pin."""
    listing = needs.listing
    lines = [*listing.requirements, *listing.constraints]
    family = [each for each in map(parse_requirement, lines) if each and each.name in _FAMILY and _applies(each)]
    flavours = [index[1] for index in map(_TORCH_INDEX.match, lines) if index]
    flavours += [part.version.partition("+")[2] for each in family for part in each.specifier if "+" in part.version]
    is_custom = any(each.url for each in family) or not all(re.fullmatch(FLAVOUR, each) for each in flavours)
    if _is_locked(listing) or (is_custom and override is None):
        if override is not None:
            raise UsageError(f"{needs.source} has hashes, so --torch cannot change it.", "Lock it with that torch.")
        note = f"{needs.source} settles the build of torch itself, so it is not checked against the GPUs."
        return dataclasses.replace(needs, pin=None, notes=(*needs.notes, note))

    def asked(name: str) -> SpecifierSet:
        return SpecifierSet(",".join(str(each.specifier) for each in family if each.name == name))

    def kept(line: str) -> str:
        name = _name(line)
        if _TORCH_INDEX.match(line) or (_TORCH_LIBRARY.fullmatch(name) and "==" in line):
            return ""
        return name if name == "torch" or (name in _FAMILY and override is not None) else line

    flavour = next(iter(flavours), needs.conda.flavour if needs.conda else None)
    pin = Pin(asked("torch"), flavour, asked("torchvision"), needs.source) if override is None else override
    freed = RequirementList(
        list(dict.fromkeys(filter(None, map(kept, listing.requirements)))),
        list(filter(None, map(kept, listing.constraints))),
        listing.uses_project,
    )
    libraries = [_name(line) for line in listing.requirements if _name(line) and not kept(line)]
    notes = [f"Left out, as each build of torch brings its own: {', '.join(libraries)}."] if libraries else []
    return _with_notes(dataclasses.replace(needs, listing=freed, pin=pin), notes)


def _applies(requirement: Requirement) -> bool:
    """Whether its marker holds on a node, as far as the operator can tell."""
    linux = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    try:
        return not requirement.marker or requirement.marker.evaluate(linux)
    except (ValueError, KeyError):
        return True
