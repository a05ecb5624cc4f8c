"""The builds of torch that PyTorch publishes for Linux, and what each needs of a machine."""

from dataclasses import dataclass

from packaging.version import Version

TESTED = Version("2.13.0")
"""The release that rankdeck's own tests run on. A newer one is taken only where the project asks for it."""


@dataclass(frozen=True)
class _Series:
    """One minor release. `cuda` lists its flavours, best first; `default` is the flavour of PyPI's wheel."""

    patches: int
    newest_python: int
    cuda: tuple[str, ...]
    default: str


_SERIES = {
    1: _Series(3, 11, ("cu121", "cu118"), "cu121"),
    2: _Series(3, 12, ("cu121", "cu118"), "cu121"),
    3: _Series(2, 12, ("cu121", "cu118"), "cu121"),
    4: _Series(2, 12, ("cu124", "cu121", "cu118"), "cu121"),
    5: _Series(2, 13, ("cu124", "cu121", "cu118"), "cu124"),
    6: _Series(1, 13, ("cu126", "cu124", "cu118"), "cu124"),
    7: _Series(2, 13, ("cu128", "cu126", "cu118"), "cu126"),
    8: _Series(1, 13, ("cu128", "cu126", "cu129"), "cu128"),
    9: _Series(2, 14, ("cu128", "cu126", "cu130"), "cu128"),
    10: _Series(1, 14, ("cu128", "cu126", "cu130"), "cu128"),
    11: _Series(1, 14, ("cu130", "cu128", "cu126"), "cu130"),
    12: _Series(2, 14, ("cu130", "cu126", "cu132"), "cu130"),
    13: _Series(1, 14, ("cu130", "cu126", "cu132"), "cu130"),
    14: _Series(2, 14, ("cu130", "cu126", "cu132"), "cu132"),
}
RELEASES = tuple(Version(f"2.{minor}.{patch}") for minor, series in _SERIES.items() for patch in range(series.patches))
# Jetson modules run only code that was compiled for them.
_EMBEDDED = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1)}


def _series(version: Version) -> _Series:
    """The series of `version`, or the nearest one for a release that is not listed."""
    return _SERIES[min(max(version.minor, 1), max(_SERIES)) if version.major == 2 else max(_SERIES)]


@dataclass(frozen=True)
class TorchBuild:
    """A release in one `flavour`, such as `cpu` or `cu128`. PyPI's wheels are not `labelled` with theirs."""

    version: Version
    flavour: str
    labelled: bool = True

    @classmethod
    def of(cls, version: Version) -> "TorchBuild":
        return cls(Version(version.public), version.local or _series(version).default, bool(version.local))

    def __str__(self) -> str:
        return f"{self.version}+{self.flavour}"

    @property
    def requirement(self) -> str:
        return f"torch=={self if self.labelled else self.version}"

    @property
    def cuda(self) -> tuple[int, int] | None:
        digits = self.flavour.removeprefix("cu")
        return divmod(int(digits), 10) if digits.isdecimal() else None

    @property
    def shares_nccl(self) -> bool:
        """Whether all CUDA flavours of this release bring the same NCCL, and so can train together."""
        return self.version.release[:2] == (2, 11)

    @property
    def newest_python(self) -> int | None:
        """The minor version of Python 3; None for a release that is not listed."""
        return _series(self.version).newest_python if self.version <= RELEASES[-1] else None

    def _kernels(self, architecture: str) -> set[int]:
        """The compute capabilities that it was compiled for, times ten."""
        assert self.cuda
        blackwell = {100, 120} if self.cuda >= (12, 8) else set()
        if architecture == "aarch64":
            thor = {110} if self.cuda >= (13, 0) else set()
            return {80, 90, *blackwell, *thor} if self.version >= Version("2.9") else set()
        if not blackwell:
            return {50, 60, 70, 75, 80, 86, 90}
        has_volta = self.cuda < (13, 0) and Version("2.8") <= self.version < Version("2.11")
        return {75, 80, 86, 90, *blackwell, *({70} if has_volta else ())}

    def runs_on(self, capability: tuple[int, int], architecture: str) -> bool:
        """Whether it has kernels for such a GPU. A kernel runs on later GPUs of its own major version."""
        major, minor = capability
        return capability not in _EMBEDDED and any(
            kernel // 10 == major and kernel % 10 <= minor for kernel in self._kernels(architecture)
        )


def builds_of(version: Version) -> list[TorchBuild]:
    return [TorchBuild(version, flavour) for flavour in (*_series(version).cuda, "cpu")]
