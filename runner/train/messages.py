"""The turns of a conversation, from the layouts of OpenAI, ShareGPT, Alpaca and others."""

from typing import Any

from .cells import VERDICTS, Notes, as_json, filled, is_empty, plain, says_no, says_yes, string, unpacked
from .errors import UsageError

Message = dict[str, Any]
"""`role`, `content` and what else a chat template reads. `weight` is 0 on an answer that is not to be learnt."""

REASONING = ("reasoning_content", "thinking")

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot", "chatgpt", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_ROLE_FIELDS = ("role", "from", "speaker")
_CONTENT_FIELDS = ("content", "value", "text", "parts")
_FOR_TEMPLATE = ("name", "tool_call_id", *REASONING)
_EXCHANGES = (("user", "assistant"), ("human", "assistant"), ("input", "output"), ("question", "answer"))


def read_turns(place: str, name: str, value: Any, notes: Notes) -> list[Message]:
    """A list of messages, or of exchanges that are each a question with its answer."""
    turns = [] if is_empty(value) else unpacked(value)
    if isinstance(turns, list):
        turns = [each for turn in turns for each in _exchange(turn)]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UsageError(f'{place}: {name} must be a list like [{{"role": "user", "content": "..."}}].')
    return [_message(place, f"message {number}", filled(turn), notes) for number, turn in enumerate(turns, 1)]


def is_answer(message: Message) -> bool:
    """Whether the model should learn to write this."""
    says_something = message["content"].strip() or "tool_calls" in message
    return bool(message["role"] == "assistant" and says_something and message.get("weight", 1))


def _exchange(turn: Any) -> list[Any]:
    if isinstance(turn, dict):
        turn = next(([turn[ask], turn[reply]] for ask, reply in _EXCHANGES if turn.keys() == {ask, reply}), turn)
    if isinstance(turn, list) and len(turn) == 2:
        return [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
    return [turn]


def _take(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields.pop(name) for name in names if name in fields), None)


def _message(place: str, title: str, fields: dict[str, Any], notes: Notes) -> Message:
    written = plain(string(place, f"the role of {title}", _take(fields, _ROLE_FIELDS)))
    if not written:
        raise UsageError(f"{place}: {title} has no role. Give it one, such as user or assistant.")
    role = _ROLES.get(written, written)
    if role not in _USUAL_ROLES:
        notes.add(f"the role {role!r} is unknown, so it is not learnt", place)
    message: Message = {"role": role, "content": _content(place, title, _take(fields, _CONTENT_FIELDS), notes)}
    calls = unpacked(fields.pop("tool_calls", None))
    if call := fields.pop("function_call", None):
        calls = [{"type": "function", "function": unpacked(call)}]
    if calls:
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    message |= {name: string(place, name, fields.pop(name)) for name in _FOR_TEMPLATE if fields.get(name)}

    against = [name for name in VERDICTS if says_no(fields.get(name))]
    against += [name for name in ("mask", "masked") if says_yes(fields.get(name))]
    if against and role == "assistant":
        message["weight"] = 0
        notes.add(f"an answer that its {against[0]} marks as bad is shown to the model, but not learnt", place)
    for name, value in fields.items():
        understood = name in (*VERDICTS, "mask", "masked") and (says_no(value) or says_yes(value))
        if not understood and not is_empty(value):
            notes.add(f"the field {name!r} of a message is not used", place)
    return message


def _content(place: str, title: str, value: Any, notes: Notes) -> str:
    """Text, or the text in a list of parts."""
    if isinstance(value, dict):
        value = [value] if filled(value).keys() & _CONTENT_FIELDS else as_json(value)
    texts = []
    for part in value if isinstance(value, list) else [value]:
        text = part
        if isinstance(part, dict):
            fields = filled(part)
            kind, text = str(fields.get("type", "text")), _take(fields, _CONTENT_FIELDS)
            if text is None or kind.startswith(("image", "audio", "video")):
                notes.add(f"a part of a message that is not text ({kind[:30]}) is left out", place)
                continue
        texts.append(string(place, f"the content of {title}", text))
    return "".join(texts)
