"""What is known about the torch in a node's Python."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class TorchFacts:
    """The answers of `rank.torch_facts`. One that is unknown, or does not apply to this build, is empty.

    `nccl` is the version that torch was built with, and `nccl_loaded` that of `nccl_library`.
    `unanswered` has a line for each question that this torch could not answer.
    """

    python: str = ""
    version: str = ""
    cuda: str = ""
    hip: str = ""
    architectures: str = ""
    nccl: str = ""
    nccl_library: str = ""
    nccl_loaded: str = ""
    nccl_packages: str = ""
    import_error: str = ""
    cuda_error: str = ""
    unanswered: str = ""

    @classmethod
    def from_stored(cls, stored: Mapping[str, str]) -> "TorchFacts":
        """Read the form that ranks send and `Record.torch` keeps, in which `version` is called `torch`."""
        known = {field.name: stored[field.name] for field in dataclasses.fields(cls) if field.name in stored}
        return cls(**{**known, "version": stored.get("torch", "")})
