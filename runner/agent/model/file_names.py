"""What a file's name says about it. Ranks import this too."""

from __future__ import annotations

import re

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt", ".bin", ".safetensors", ".pth.tar", ".distcp", ".metadata")
_LOG = re.compile(r"\.(log|out|err|csv|tsv|jsonl|wandb)$|tfevents|(^|[/_.-])logs?([_.-][^/]*)?\.txt$")
_DRAFT = re.compile(r"(\.(tmp|temp|part|partial|incomplete)|~)(/|$)|(^|/)(\.tmp|tmp-checkpoint)")
_NOTE = re.compile(
    r"\.(json|txt|ya?ml|toml|cfg|ini|md|py|sh|jinja|html|png|jpe?g|gif|svg|pdf|wav|mp4|lock)$"
    r"|(^|/)(training_args\.bin|tokenizer\.model)$"
)
_STATE = re.compile(r"(state|checkpoint|ckpt|snapshot|resume|step)[^/]*\.(json|txt)$")
_NUMBER = re.compile(r"[_-]?\d+(\.\d+)?")


def is_checkpoint(path: str) -> bool:
    return path.endswith(CHECKPOINT_SUFFIXES)


def is_log(path: str) -> bool:
    """Whether the file only ever grows, so that any state of it is worth copying and none is a save."""
    return bool(_LOG.search(path))


def is_draft(path: str) -> bool:
    """Whether the name is one that scripts write to before they rename."""
    return bool(_DRAFT.search(path.removeprefix("~/")))


def may_hold_state(path: str) -> bool:
    """Whether a script could resume from the file. It could not from a log, a picture or a copy of its settings."""
    return not is_log(path) and (not _NOTE.search(path) or bool(_STATE.search(path)))


def series(path: str) -> str:
    """`path` without its numbers, which is what the saves of one script have in common."""
    return _NUMBER.sub("", path)
