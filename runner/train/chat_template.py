"""Writes conversations in a model's chat template, without losing what the template has no place for."""

import json
import re
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any

from .cells import as_json, unpacked
from .errors import UsageError, first_line
from .examples import Chat
from .messages import Message

PLAIN_CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token or '' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
"""For a tokenizer that has none. It is saved with the final model."""

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = date(2024, 7, 26)
"""The one that Llama's templates fall back on."""

# Trial conversations carry this word, to see whether the template writes it.
_WORD = "kingfisher"
_QUESTION = {"role": "user", "content": "Hello"}
_TOOL = {"name": _WORD, "description": "A bird", "parameters": {"type": "object", "properties": {}}}


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_CHAT_TEMPLATE
        self._tokenizer = tokenizer
        # With today's date in it, the samples would differ between time zones, and from yesterday's checkpoint.
        self._source = _TODAY.sub(lambda call: json.dumps(_FIXED_DAY.strftime(call[2])), tokenizer.get_chat_template())

    def render(self, chat: Chat, count: int | None = None, prompting: bool = False) -> str:
        """The first `count` messages. With `prompting`, the opening of an answer follows them."""
        try:
            text: str = self._tokenizer.apply_chat_template(
                chat.messages[:count],
                tools=chat.tools,
                chat_template=self._source,
                add_generation_prompt=prompting,
                tokenize=False,
            )
        except Exception as error:
            raise UsageError(f"{chat.place}: the model's chat template refuses this: {first_line(error)}") from error
        return text

    def adapt(self, chat: Chat) -> Chat:
        """Move tools, calls and a system message into text that the template does write, where it would not."""
        messages = [self._with_calls(each) if "tool_calls" in each else each for each in chat.messages]
        tools = chat.tools
        if tools and not (all(isinstance(tool, dict) for tool in tools) and self._writes_tools):
            listing = "\n".join(["Tools:", *(tool if isinstance(tool, str) else as_json(tool) for tool in tools)])
            system = f"{messages.pop(0)['content']}\n\n" if messages[0]["role"] == "system" else ""
            messages, tools = [{"role": "system", "content": system + listing}, *messages], None
        if [each["role"] for each in messages[:2]] == ["system", "user"] and not self._writes_system:
            messages[:2] = [messages[1] | {"content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}]
        return replace(chat, messages=messages, tools=tools)

    def _with_calls(self, message: Message) -> Message:
        calls = [_with_parsed_arguments(call) for call in message["tool_calls"]]
        if self._writes_parsed_calls:
            return message | {"tool_calls": calls}
        if self._writes_calls_in_text:
            return message
        written = [as_json(call.get("function", call) if isinstance(call, dict) else call) for call in calls]
        rest = {name: value for name, value in message.items() if name != "tool_calls"}
        return rest | {"content": "\n".join([message["content"], *written]).strip()}

    def _writes(self, *messages: Message, tools: list[Any] | None = None) -> bool:
        try:
            return _WORD in self.render(Chat("", list(messages), tools))
        except UsageError:
            return False

    def _writes_call(self, arguments: Any) -> bool:
        call = {"id": "123456789", "type": "function", "function": {"name": "look", "arguments": arguments}}
        return self._writes(_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]})

    @cached_property
    def _writes_system(self) -> bool:
        return self._writes({"role": "system", "content": _WORD}, _QUESTION, {"role": "assistant", "content": "Hi"})

    @cached_property
    def _writes_tools(self) -> bool:
        return self._writes(_QUESTION, tools=[{"type": "function", "function": _TOOL}])

    @cached_property
    def _writes_parsed_calls(self) -> bool:
        return self._writes_call({"at": _WORD})

    @cached_property
    def _writes_calls_in_text(self) -> bool:
        return self._writes_call(json.dumps({"at": _WORD}))


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's files hold the arguments as JSON text, which most templates would quote a second time."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or "arguments" not in function:
        return call
    return call | {"function": function | {"arguments": unpacked(function["arguments"])}}
