"""Checkpoints with no shared disk: every node keeps whole copies, and a node that lacks one asks a peer."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from . import tensorfile
from .errors import TrainError, UsageError
from .events import warn
from .group import RankGroup
from .output import OutputFolder, replacing, writing
from .settings import Settings, differences, was_read_otherwise

FORMAT = 1
_NAME = re.compile(r"step-(\d+)\.safetensors")


@dataclass(frozen=True)
class Checkpoint:
    step: int
    attempt: str
    """Two attempts can pass the same step with other weights, so the step alone names no checkpoint."""
    settings: Settings
    method: Settings
    """Settings that may change on a resume, with a warning."""


class Checkpoints:
    def __init__(self, output: OutputFolder, group: RankGroup, settings: Settings, method: Settings, keep: int) -> None:
        self._output = output
        self._group = group
        self._settings = settings
        self._method = method
        self._keep = keep

    def path(self, step: int) -> Path:
        return self._output.checkpoints / f"step-{step:08d}.safetensors"

    def _steps(self) -> list[int]:
        names = (_NAME.fullmatch(path.name) for path in self._output.checkpoints.iterdir())
        return sorted(int(name[1]) for name in names if name and name[0] == self.path(int(name[1])).name)

    def save(self, step: int, state: Mapping[str, torch.Tensor], is_split: bool) -> None:
        """Write a whole checkpoint on every node. Of a split model, each rank gives the state of its own layers."""
        checkpoint = Checkpoint(step, self._output.attempt, self._settings, self._method)
        metadata = {"rankdeck_format": str(FORMAT), "rankdeck": json.dumps(asdict(checkpoint))}
        shapes, pieces = (
            tensorfile.contents_of_all_ranks(state, self._group) if is_split else tensorfile.contents(state)
        )
        with self._group.together():
            try:
                if self._output.writes:
                    with replacing(self.path(step)) as partial, partial.open("wb") as file:
                        tensorfile.write_contents(file, (shapes, pieces), metadata)
            finally:
                # The others wait for this rank's part, even if it writes nothing or its disk is full.
                for _ in pieces if is_split else ():
                    pass
        # Only now does every node have the new one.
        if self._output.writes:
            for old in self._steps()[: -self._keep]:
                self.path(old).unlink(missing_ok=True)

    def restore(self, state: Mapping[str, torch.Tensor], optional: Mapping[str, torch.Tensor]) -> int:
        """Load the newest checkpoint that any node holds whole, and return its step; 0 if there is none."""
        group = self._group
        own: list[Checkpoint] = []
        with group.together():
            if self._output.writes:
                own = [found for step in self._steps() if (found := self._describe(step))]
        offers = [Checkpoint(**each) for theirs in group.gather([*map(asdict, own)]) for each in theirs]
        distinct = {(each.step, each.attempt): each for each in offers}
        for checkpoint in sorted(distinct.values(), key=lambda each: -each.step):
            with group.together():
                whole = checkpoint in own and self._is_whole(checkpoint.step)
            standing = group.gather("has" if whole else "lacks" if self._output.writes else "shares")
            if "has" in standing:
                self._spread(self.path(checkpoint.step), standing)
                self._load(checkpoint, state, optional)
                return checkpoint.step
        return 0

    def _describe(self, step: int) -> Checkpoint | None:
        """Read a file's header, and refuse other settings. The slow checksum is only taken before refusing."""
        path = self.path(step)
        try:
            metadata = tensorfile.read_metadata(path)
            if int(metadata["rankdeck_format"]) > FORMAT:
                raise UsageError(
                    f"{path} has format {metadata['rankdeck_format']}, newer than this rankdeck's {FORMAT}. "
                    "Upgrade rankdeck, or choose another --output."
                )
            checkpoint = Checkpoint(**json.loads(metadata["rankdeck"]))
        except (tensorfile.Damaged, KeyError, TypeError, ValueError):
            self._set_aside(path, "its header is unreadable")
            return None
        except OSError as error:
            raise TrainError(f"Cannot read {path}: {error.strerror}.") from error
        if checkpoint.step != step:
            self._set_aside(path, f"it holds step {checkpoint.step}")
            return None
        if checkpoint.settings == self._settings or was_read_otherwise(checkpoint.settings, self._settings):
            return checkpoint
        if not self._is_whole(step):
            return None
        different = differences(checkpoint.settings, self._settings, "there", "now")
        raise UsageError(
            f"{path} comes from other settings: {different}. "
            "Use those settings to resume it, or choose another --output."
        )

    def _is_whole(self, step: int) -> bool:
        try:
            tensorfile.verify(self.path(step))
        except (tensorfile.Damaged, OSError) as error:
            self._set_aside(self.path(step), str(error))
            return False
        return True

    def _set_aside(self, path: Path, reason: str) -> None:
        with writing(path):
            path.replace(path.with_suffix(".damaged"))
        warn(
            f"checkpoint {path} on rank {self._group.rank} is damaged ({reason}), and was renamed to .damaged; "
            "falling back to a peer's copy, an earlier checkpoint or the start"
        )

    def _spread(self, path: Path, standing: list[str]) -> None:
        group = self._group
        holders = [rank for rank, each in enumerate(standing) if each == "has"]
        lacking = [rank for rank, each in enumerate(standing) if each == "lacks"]
        if not lacking:
            return
        sizes = group.gather(path.stat().st_size if group.rank in holders else 0)
        with group.together():
            for index, receiver in enumerate(lacking):
                sender = holders[index % len(holders)]
                size = f"{sizes[sender] / 1e6:.1f} MB"
                group.say(f"rank {receiver} gets {path.name} ({size}) from rank {sender}")
                if group.rank == sender:
                    with path.open("rb") as file:
                        while data := file.read(tensorfile.CHUNK):
                            group.send(bytearray(data), receiver)
                elif group.rank == receiver:
                    self._receive(path, sizes[sender], sender)

    def _receive(self, path: Path, size: int, sender: int) -> None:
        pieces = (
            self._group.receive(min(tensorfile.CHUNK, size - start), sender)
            for start in range(0, size, tensorfile.CHUNK)
        )
        try:
            with replacing(path) as partial, partial.open("wb") as file:
                for piece in pieces:
                    file.write(piece)
        finally:
            # Even with a full disk, the sender must get to the end to hear of it.
            for _ in pieces:
                pass

    def _load(
        self, checkpoint: Checkpoint, state: Mapping[str, torch.Tensor], optional: Mapping[str, torch.Tensor]
    ) -> None:
        path = self.path(checkpoint.step)
        with self._group.together():
            if absent := tensorfile.read_into(path, {**state, **optional}) - set(optional):
                raise UsageError(f"{path} is of another model: it lacks {min(absent)}. Choose another --output.")
        changed = differences(checkpoint.method, self._method, "in the checkpoint", "now")
        if changed and self._group.rank == 0:
            warn(f"{changed}, so the loss may take another course from here")
        if self._group.rank == 0 and checkpoint.settings != self._settings:
            warn(
                f"{path} is from an older rankdeck, so it cannot be checked that the data is the same. "
                "Training goes on with the samples as they are read now; --show-data prints them"
            )
