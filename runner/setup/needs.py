"""What a project needs installed: from its own file, and the built-in trainer's where a job runs that."""

import dataclasses
import importlib.metadata
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from ..config import Config
from ..config.encoding import read_text
from ..config.model import TRAINER_MODULE
from ..doctor.torch_choice import FLAVOUR, Pin
from ..errors import UsageError
from .conda_file import CondaFile, read_conda_file
from .requirements import RequirementList, add_lines, parse_requirement, read_requirements

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILES = ("requirements.txt", "pyproject.toml", "environment.yml", "environment.yaml")
TRAINER_PYTHON = ">=3.11"
_NEED_TRAINER_PYTHON = ("transformers", "peft")
_FAMILY = ("torch", "torchvision", "torchaudio")
# Other projects copy the /whl/cu121 layout for their own wheels, and those indexes must stay.
_TORCH_INDEX = re.compile(r"(?:--(?:extra-)?index-url[\s=]|-i\s*)\S*torch\S*/whl/([\w./]+?)/?$")
_THE_PROJECT = re.compile(r"((-e|--editable)[\s=]*)?\./?(\[.*\])?")
# What `pip freeze` lists beside torch. They belong to one build, and another brings its own.
_TORCH_LIBRARY = re.compile(
    r"triton|cuda-(toolkit|bindings)|nvidia-(cublas|cuda|cudnn|cufft|cufile|curand|cusolver|cusparse|nccl|nv).*"
)


@dataclass(frozen=True)
class Needs:
    """`pin` is None where the project's file settles torch in a way that cannot be checked."""

    source: str
    listing: RequirementList
    python: SpecifierSet = field(default_factory=SpecifierSet)
    conda: CondaFile | None = None
    pin: Pin | None = field(default_factory=Pin)
    has_trainer: bool = False
    notes: tuple[str, ...] = ()


def find_needs(config: Config, file: Path | None = None, override: Pin | None = None) -> Needs:
    """`override` replaces what the project says of torch's version."""
    candidates = [file] if file else [path for name in FILES if (path := config.root / name).is_file()]
    needs = next(filter(None, map(_read, candidates)), None)
    if file and not needs:
        raise UsageError(f"{file} lists no dependencies.", "Name them as `dependencies` under [project].")
    trainers = [job.command for job in config.jobs.values() if job.command[:2] == ("-m", TRAINER_MODULE)]
    if needs and any(map(_THE_PROJECT.fullmatch, needs.listing.requirements)) and needs.source != "pyproject.toml":
        needs = _with_own_torch(needs, config.root / "pyproject.toml")
    if not needs or trainers:
        needs = _with_trainer(needs, trainers)
    if not _is_locked(needs.listing):
        needs.listing.requirements.append("torch")
    return _with_pin(needs, override)


def _read(path: Path) -> Needs | None:
    if path.suffix.lower() == ".toml":
        return _read_pyproject(path)
    if path.suffix.lower() in (".yml", ".yaml"):
        conda = read_conda_file(path)
        return Needs(path.name, conda.listing, SpecifierSet(conda.python or ""), conda, notes=conda.notes)
    listing = read_requirements(path)
    return Needs(path.name, listing, notes=() if listing.requirements else (f"{path.name} lists no package.",))


def _read_pyproject(path: Path) -> Needs | None:
    """None for one that only configures tools."""
    listing = RequirementList()
    try:
        document = tomllib.loads(read_text(path))
        project, tools = document.get("project", {}), document.get("tool", {})
        dependencies = project.get("dependencies", [])
        if not isinstance(dependencies, list):
            raise TypeError("`dependencies` must be a list")
        add_lines(listing, dependencies, path)
        python = SpecifierSet(project.get("requires-python", ""))
        is_computed = "dependencies" in project.get("dynamic", ()) or ("poetry" in tools and not project)
        has_sources = "sources" in tools.get("uv", {})
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read: {error}.", "Correct it, or name another file with --from.") from None
    # A package under src/ cannot be imported from the project's folder until it is installed.
    if is_computed or (project and "build-system" in document and (path.parent / "src").is_dir()):
        add_lines(listing, ["-e ."], path)
    notes = (f"[tool.uv.sources] in {path.name} is not read.",) if has_sources else ()
    return Needs(path.name, listing, python, notes=notes) if listing.requirements else None


def _with_own_torch(needs: Needs, pyproject: Path) -> Needs:
    """`-e .` brings the project's own dependencies, and so its pin of torch."""
    if pyproject.is_file() and (own := _read_pyproject(pyproject)):
        needs.listing.requirements += [line for line in own.listing.requirements if _name(line) in _FAMILY]
        return dataclasses.replace(needs, python=needs.python & own.python)
    return needs


def _name(line: str) -> str:
    return requirement.name if (requirement := parse_requirement(line)) else ""


def _with_trainer(needs: Needs | None, commands: list[tuple[str, ...]]) -> Needs:
    text = "\n".join(" ".join(command) for command in commands)
    extras = ["train", *["quant"] * ("--load-in-4bit" in text)]
    uses_transformers = set(re.findall(r"--model[ =](\S+)", text)) - {"simple_cnn"}
    lines = ["numpy"]
    for requirement in map(Requirement, importlib.metadata.requires("rankdeck") or ()):
        marker = requirement.marker
        if marker and "extra" in str(marker) and any(marker.evaluate({"extra": extra}) for extra in extras):
            is_optional = requirement.name in _NEED_TRAINER_PYTHON and not uses_transformers
            lines.append(f"{requirement.name}{requirement.specifier}" + "; python_version >= '3.11'" * is_optional)
    source = f"{needs.source} and the built-in trainer" if needs else "the built-in trainer"
    needs = needs or Needs("", RequirementList())
    if _is_locked(needs.listing):
        return needs
    own = set(map(_name, needs.listing.requirements))
    needs.listing.requirements += [line for line in lines if _name(line) not in own]
    python = needs.python & TRAINER_PYTHON if uses_transformers else needs.python
    return dataclasses.replace(needs, source=source, python=python, has_trainer=True)


def _is_locked(listing: RequirementList) -> bool:
    """With hashes, pip takes no requirement or constraint that lacks one."""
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
    return dataclasses.replace(needs, listing=freed, pin=pin)


def _applies(requirement: Requirement) -> bool:
    """Whether its marker holds on a node, as far as the operator can tell."""
    linux = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    try:
        return not requirement.marker or requirement.marker.evaluate(linux)
    except (ValueError, KeyError):
        return True
