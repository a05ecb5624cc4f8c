"""Holds tokenized samples: a few in memory, and many in a file that the datasets library maps from disk."""

import hashlib
import importlib.util
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from .errors import TrainError, require
from .events import warn
from .task import IGNORED, Batch, Samples

Tokenized = tuple[list[int], bytes | bytearray]
"""A sample's tokens, and for each a byte that is 1 if it is learnt."""

_Row = dict[str, bytes]

BLOCK_TOKENS = 2**19
"""Data of up to this many tokens stays in memory. More is written to disk, a block at a time."""


def store(tokenized: Iterable[Tokenized]) -> Samples:
    """Of each sample, only its length and its number of labels need memory."""
    lengths, targets, checksum = array("i"), array("i"), hashlib.sha256()
    # Checkpoints hold the checksum, so its order is fixed: all tokens, all marks, all lengths.
    with tempfile.SpooledTemporaryFile(BLOCK_TOKENS) as marks:

        def blocks() -> Iterator[list[_Row]]:
            block, size = [], 0
            for tokens, learnt in tokenized:
                block.append({"tokens": array("i", tokens).tobytes(), "learnt": bytes(learnt)})
                lengths.append(len(tokens))
                targets.append(learnt.count(1, 1))
                checksum.update(block[-1]["tokens"])
                marks.write(learnt)
                if (size := size + len(tokens)) >= BLOCK_TOKENS:
                    yield block
                    block, size = [], 0
            yield block

        try:
            rows = _keep(blocks())
        except OSError as error:
            raise TrainError(
                f"Cannot write the tokens to disk: {error.strerror or error}. They take 5 bytes each in "
                "HF_DATASETS_CACHE, and 1 in TMPDIR. Make room, or point those variables at a larger disk."
            ) from error
        marks.seek(0)
        while data := marks.read(BLOCK_TOKENS):
            checksum.update(data)
    checksum.update(lengths)
    return Samples(
        range(len(lengths)),
        lambda ids: _batch([rows[each] for each in ids]),
        checksum.hexdigest()[:16],
        lengths,
        targets,
    )


def _keep(blocks: Iterator[list[_Row]]) -> Any:
    """Something that gives a row for its number."""
    first, second = next(blocks), next(blocks, None)
    if second is None:
        return first
    if importlib.util.find_spec("datasets") is None:
        warn("the data is held in memory. With the datasets package installed, it would stay on disk")
        return [*first, *second, *chain.from_iterable(blocks)]
    datasets, arrow = require("datasets", "Large data"), require("pyarrow", "Large data")
    folder = Path(datasets.config.HF_DATASETS_CACHE)
    folder.mkdir(parents=True, exist_ok=True)
    schema = arrow.schema({"tokens": arrow.binary(), "learnt": arrow.binary()})
    # The file has no name, so its room is freed however the process ends.
    with tempfile.TemporaryFile(dir=folder) as file:
        with arrow.ipc.new_stream(file, schema) as writer:
            for block in chain([first, second], blocks):
                writer.write_table(arrow.Table.from_pylist(block, schema))
        file.flush()
        file.seek(0)
        return datasets.Dataset.from_file(f"/dev/fd/{file.fileno()}")


def _batch(rows: list[_Row]) -> Batch:
    inputs = torch.zeros(len(rows), max(len(row["learnt"]) for row in rows), dtype=torch.long)
    mask, labels = torch.zeros_like(inputs), torch.full_like(inputs, IGNORED)
    for at, row in enumerate(rows):
        tokens = torch.frombuffer(bytearray(row["tokens"]), dtype=torch.int32)
        learnt = torch.frombuffer(bytearray(row["learnt"]), dtype=torch.bool)
        inputs[at, : len(tokens)] = tokens
        mask[at, : len(tokens)] = 1
        labels[at, : len(tokens) - 1] = tokens[1:].where(learnt[1:], IGNORED)
    return {"input_ids": inputs, "attention_mask": mask}, labels
