"""The turns of a conversation, from the layouts of OpenAI, ShareGPT, Alpaca and others."""

from typing import Any

from .cells import VERDICTS, Notes, as_json, filled, is_empty, is_missing, plain, says_no, says_yes, string, unpacked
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
# The types of parts in the layouts of Anthropic, OpenAI's Responses, Gemini, Bedrock and Vercel, without _ and -.
_CALL_PARTS = ("tooluse", "toolcall", "functioncall", "servertooluse")
_RESULT_PARTS = ("toolresult", "toolresponse", "functionresponse", "functionresult", "functioncalloutput")
_THOUGHT_PARTS = ("thinking", "reasoning")
_CALL_IDS = ("call_id", "tool_call_id", "tool_use_id", "toolcallid", "tooluseid", "id")


def read_turns(place: str, name: str, value: Any, notes: Notes) -> list[Message]:
    """A list of messages, or of exchanges that are each a question with its answer."""
    turns = [] if is_empty(value) else unpacked(value)
    if isinstance(turns, list):
        turns = [each for turn in turns for each in _exchange(turn)]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UsageError(f'{place}: {name} must be a list like [{{"role": "user", "content": "..."}}].')
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        fields = filled(turn)
        kind = _kind(fields)[0]
        if kind in (*_CALL_PARTS, *_RESULT_PARTS) and not fields.keys() & _ROLE_FIELDS:
            # In OpenAI's Responses layout, each call and result stands in the list by itself.
            if kind in _CALL_PARTS and messages and messages[-1]["role"] == "assistant":
                messages[-1].setdefault("tool_calls", []).append(_call(place, fields))
                continue
            fields = {"role": "assistant" if kind in _CALL_PARTS else "tool", "content": [fields]}
        messages += _messages(place, f"message {number}", fields, notes)
    return messages


def read_tool(tool: Any) -> Any:
    """A tool's description in OpenAI's layout, which is the one that templates read."""
    if not isinstance(tool, dict) or "name" not in tool or "function" in tool:
        return tool
    fields = {"parameters" if name == "input_schema" else name: each for name, each in tool.items() if name != "type"}
    return {"type": "function", "function": fields}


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


def _messages(place: str, title: str, fields: dict[str, Any], notes: Notes) -> list[Message]:
    """One message, after any results of tools that it holds as parts."""
    written = plain(string(place, f"the role of {title}", _take(fields, _ROLE_FIELDS)))
    if not written:
        raise UsageError(f"{place}: {title} has no role. Give it one, such as user or assistant.")
    role = _ROLES.get(written, written)
    if role not in _USUAL_ROLES:
        notes.add(f"the role {role!r} is unknown, so it is not learnt", place)
    content = _take(fields, _CONTENT_FIELDS)
    calls = [each for name in ("tool_calls", "function_call") for each in _listed(unpacked(fields.pop(name, None)))]
    if written == "function_call" and isinstance(unpacked(content), dict | list):
        content, calls = None, calls + _listed(unpacked(content))
    parts, results, thoughts = [], [], []
    for part in _listed(content):
        kind, inner = _kind(filled(part)) if isinstance(part, dict) else ("", {})
        if kind in _CALL_PARTS:
            calls.append(inner)
        elif kind in _RESULT_PARTS:
            results.append(_result(place, title, inner, notes))
        elif kind in _THOUGHT_PARTS:
            thoughts.append(_content(place, title, _take(inner, (*_THOUGHT_PARTS, *_CONTENT_FIELDS)), notes))
        else:
            parts.append(part)
    text = _content(place, title, content if isinstance(content, dict) and parts else parts, notes)
    message: Message = {"role": role, "content": text}
    if calls:
        message["tool_calls"] = [_call(place, each) for each in calls]
    if thoughts:
        message |= dict.fromkeys(REASONING, "\n".join(thoughts))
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
    return results if results and not (text.strip() or calls) else [*results, message]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if is_missing(value) or value in ("", {}) else [value]


def _kind(part: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A part's type, and its fields. Some layouts put those under a key that names the type."""
    for name, inner in part.items():
        if (kind := name.replace("_", "")) in (*_CALL_PARTS, *_RESULT_PARTS) and isinstance(inner, dict):
            return kind, filled(inner)
    return plain(str(part.get("type", ""))).replace("_", "").replace("-", ""), part


def _call(place: str, call: Any) -> dict[str, Any]:
    """A tool call in OpenAI's layout, but with its arguments parsed, as most templates want them."""
    outer = filled(call) if isinstance(call := unpacked(call), dict) else {}
    fields = filled(outer["function"]) if isinstance(outer.get("function"), dict) else outer
    name = string(place, "the name of a tool call", _take(fields, ("name", "toolname")))
    if not name:
        raise UsageError(f'{place}: a tool call has no name. Write it as {{"name": "...", "arguments": {{...}}}}.')
    arguments = unpacked(_take(fields, ("arguments", "input", "args", "parameters")))
    number = string(place, "the id of a tool call", _take(outer, _CALL_IDS))
    function = {"name": name, "arguments": {} if is_empty(arguments) else arguments}
    return {"type": "function", "function": function} | ({"id": number} if number else {})


def _result(place: str, title: str, fields: dict[str, Any], notes: Notes) -> Message:
    value = _take(fields, ("content", "output", "result", "response", "text"))
    is_text = isinstance(value, str | None) or any(
        isinstance(part, dict) and part.keys() & {"type", "text"} for part in (value if isinstance(value, list) else ())
    )
    about = {"tool_call_id": _take(fields, _CALL_IDS), "name": _take(fields, ("name", "toolname"))}
    message = {"role": "tool", "content": _content(place, title, value if is_text else as_json(value), notes)}
    return message | {name: string(place, name, each) for name, each in about.items() if each}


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
