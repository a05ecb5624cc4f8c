"""The archives that a node's loader asks for: rankdeck's own code, and psutil."""

import functools
import hashlib
import importlib.util
import io
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

RUNNER = Path(__file__).parents[1]


def _origin(module: str) -> Path:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin, f"{module} is a dependency"
    return Path(spec.origin)


@functools.cache
def _code() -> dict[str, bytes]:
    """Two path entries: `agent` for the agent and the keeper, and `ranks` for the training Python."""
    files = {"agent/pynvml.py": _origin("pynvml").read_bytes()}
    for entry, packages in (("agent", ["agent"]), ("ranks", ["rank", "train"])):
        files[f"{entry}/rankdeck/__init__.py"] = files[f"{entry}/rankdeck/runner/__init__.py"] = b""
        for package in packages:
            for path in sorted((RUNNER / package).rglob("*.py")):
                files[f"{entry}/rankdeck/runner/{path.relative_to(RUNNER)}"] = path.read_bytes()
    # The trainer decodes text files as the rest of rankdeck does.
    for name in ("agent/__init__.py", "agent/encoding.py"):
        files[f"ranks/rankdeck/runner/{name}"] = (RUNNER / name).read_bytes()
    # Lightning finds rank/lightning.py by these entry points.
    files["ranks/rankdeck_ranks-0.dist-info/METADATA"] = b"Metadata-Version: 2.1\nName: rankdeck-ranks\nVersion: 0\n"
    files["ranks/rankdeck_ranks-0.dist-info/entry_points.txt"] = (
        b"[lightning.pytorch.callbacks_factory]\nrankdeck = rankdeck.runner.rank.lightning:for_lightning\n"
        b"[pytorch_lightning.callbacks_factory]\nrankdeck = rankdeck.runner.rank.lightning:for_pytorch_lightning\n"
    )
    return files


@functools.cache
def code_digest() -> str:
    digest = hashlib.sha256()
    for name, content in _code().items():
        digest.update(f"{name}\0{len(content)}\0".encode() + content)
    return digest.hexdigest()[:16]


@functools.cache
def code_archive() -> bytes:
    return _archive(_code())


@functools.cache
def psutil_archive(platform: str) -> bytes:
    """This machine's psutil where it will load on `platform`; else nothing, and the node asks pip."""
    system, folder = os.uname(), _origin("psutil").parent
    portable = "CS_GNU_LIBC_VERSION" in os.confstr_names and any(folder.glob("*.abi3.so"))
    if not portable or platform != f"{system.sysname}-{system.machine}-glibc":
        return b""
    paths = [*folder.glob("*.py"), *folder.glob("*.so")]
    return _archive({f"psutil/{path.name}": path.read_bytes() for path in paths})


def _archive(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()
