"""What a value in a row means, in the many ways that people write it, and the notes on what is left out."""

import json
import math
from typing import Any

from .errors import UsageError

# Columns and message fields that say whether an answer is to be learnt. Any one that says no is followed.
VERDICTS = (
    *("label", "kto_tag", "weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable"),
    *("desirable", "correct", "is_correct"),
)
_NO = ("false", "0", "0.0", "-1", "no", "bad", "rejected", "undesirable", "incorrect", "wrong")


def plain(name: str) -> str:
    return name.strip().lower()


def is_missing(value: Any) -> bool:
    """Whether a cell has no value. Python writes a missing cell of a pandas table as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    return is_missing(value) or value in ([], {}) or (isinstance(value, str) and not value.strip())


def filled(row: dict[str, Any]) -> dict[str, Any]:
    """The cells that have a value, under plain names."""
    return {plain(name): value for name, value in row.items() if not is_missing(value)}


def says_no(value: Any) -> bool:
    return isinstance(value, str | int | float) and plain(str(value)) in _NO


def says_yes(value: Any) -> bool:
    return isinstance(value, str | int | float) and plain(str(value)) in ("true", "1", "1.0", "yes", "good")


def string(place: str, name: str, value: Any) -> str:
    if is_missing(value):
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UsageError(f"{place}: {name} must be text, not {json.dumps(value, default=str)[:60]}.")
    try:
        str(value).encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{place}: {name} holds half of a surrogate pair, which is not text.") from error
    return str(value)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def unpacked(value: Any) -> Any:
    """The list or object that a text holds as JSON, which is how a CSV cell has to hold one. Else the value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


class Notes:
    """Remarks on the data, each told once however many rows it applies to."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, str]] = {}

    def add(self, remark: str, place: str) -> None:
        count, first = self._seen.get(remark, (0, place))
        self._seen[remark] = count + 1, first

    def lines(self) -> list[str]:
        return [
            f"{remark}: {first}" if count == 1 else f"{remark}: {first}, and {count - 1:,} more"
            for remark, (count, first) in self._seen.items()
        ]
