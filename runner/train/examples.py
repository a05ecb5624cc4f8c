"""What a row teaches: plain text, a prompt and its completion, or a conversation."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .errors import UsageError
from .options import Options
from .records import Row

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("input", "output"),
)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


@dataclass(frozen=True)
class Text:
    place: str
    text: str


@dataclass(frozen=True)
class Pair:
    place: str
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    place: str
    messages: list[dict[str, Any]]


Example = Text | Pair | Chat


def _plain(name: str) -> str:
    return name.strip().lower()


def _is_missing(value: Any) -> bool:
    """Python writes a missing cell of a pandas table as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


class Columns:
    """Finds the columns to learn from, by the flags or by their usual names."""

    def __init__(self, options: Options) -> None:
        self._choices: list[tuple[str, ...]] = [*((name,) for name in _CONVERSATIONS), *_PAIRS, ("text",)]
        self._named = bool(options.prompt_column or options.text_column)
        if options.prompt_column and options.completion_column:
            self._choices = [(_plain(options.prompt_column), _plain(options.completion_column))]
        elif options.text_column:
            self._choices = [(_plain(options.text_column),)]

    def _choose(self, names: Iterable[str]) -> tuple[str, ...]:
        present = set(map(_plain, names))
        return next((choice for choice in self._choices if present.issuperset(choice)), ())

    def is_header(self, cells: list[str]) -> bool:
        return bool(self._choose(cells))

    def example(self, row: Row) -> Example:
        place, columns = row
        if isinstance(columns, str):
            return Text(place, columns)
        values = {_plain(name): value for name, value in columns.items() if not _is_missing(value)}
        chosen = self._choose(values) or self._choose(columns)
        if not chosen:
            wanted = " and ".join(self._choices[0]) if self._named else "text, messages, or prompt and completion"
            raise UsageError(
                f"{place}: expected {wanted}, but found {', '.join(map(repr, columns)) or 'nothing'}. "
                "Name the columns with --text-column, or --prompt-column and --completion-column."
            )
        first, last = values.get(chosen[0]), values.get(chosen[-1])
        if chosen[0] in _CONVERSATIONS:
            return _chat(place, first)
        if len(chosen) == 1:
            return Text(place, _string(place, chosen[0], first))
        if isinstance(first, list) and isinstance(last, list):
            return _chat(place, first + last)
        prompt, completion = _string(place, chosen[0], first), _string(place, chosen[1], last)
        if chosen[0] == "instruction":
            details = [_string(place, name, values[name]) for name in ("input", "context") if values.get(name)]
            prompt = "\n\n".join([prompt, *details])
        for name, text in zip(chosen, (prompt, completion), strict=True):
            if not text.strip():
                raise UsageError(f"{place}: {name} is empty. Fill it, or remove the row.")
        return Pair(place, prompt, completion)


def _string(place: str, name: str, value: Any) -> str:
    if _is_missing(value) or isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UsageError(f"{place}: {name} must be text, not {json.dumps(value, default=str)[:60]}.")
    try:
        str(value).encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{place}: {name} holds half of a surrogate pair, which is not text.") from error
    return str(value)


def _chat(place: str, turns: Any) -> Chat:
    if isinstance(turns, str):
        # A CSV cell can only hold the list as JSON.
        try:
            turns = json.loads(turns)
        except (ValueError, RecursionError):
            turns = None
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UsageError(f'{place}: messages must be a list like [{{"role": "user", "content": "..."}}].')
    messages = []
    for number, turn in enumerate(turns, 1):
        turn = {_plain(name): value for name, value in turn.items()}
        role = _plain(_string(place, f"the role of message {number}", turn.get("role", turn.get("from"))))
        content = turn.get("content", turn.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(_string(place, f"the text of message {number}", part["text"]) for part in content)
        calls = {"tool_calls": turn["tool_calls"]} if turn.get("tool_calls") else {}
        content = _string(place, f"the content of message {number}", content or "" if calls else content)
        messages.append({"role": _ROLES.get(role, role), "content": content, **calls})
    if not any(each["role"] == "assistant" and (each["content"].strip() or len(each) > 2) for each in messages):
        raise UsageError(f"{place}: no message is an answer with the role assistant, so there is nothing to learn.")
    return Chat(place, messages)
