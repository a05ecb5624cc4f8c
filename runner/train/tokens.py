"""Examples as tokens, with labels only on what the model should learn to write."""

import hashlib
import json
import re
from array import array
from collections.abc import Iterable
from dataclasses import replace
from datetime import date
from typing import Any

import torch

from .errors import UsageError, first_line
from .events import warn
from .examples import Chat, Example, Pair, Text
from .task import DATE_FIXED, IGNORED, Batch, Samples

PLAIN_CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token or '' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
"""For a tokenizer that has none. It is saved with the final model."""

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = date(2024, 7, 26)
"""The one that Llama's templates fall back on."""

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")

_SYNTHETIC_COUNT = 8192
_SYNTHETIC_WORDS = 512


class Corpus:
    """Samples of any length in flat arrays, which take five bytes a token."""

    def __init__(self) -> None:
        self._tokens = array("i")
        self._learnt = bytearray()
        self._starts: list[int] = []
        self._lengths: list[int] = []
        self._targets: list[int] = []

    def __len__(self) -> int:
        return len(self._starts)

    def add(self, tokens: list[int], learnt: bytes | bytearray) -> bool:
        """Leaves out a sample with nothing to predict. Nothing predicts the first token."""
        targets = sum(learnt[1:])
        if targets:
            self._starts.append(len(self._tokens))
            self._lengths.append(len(tokens))
            self._targets.append(targets)
            self._tokens.extend(tokens)
            self._learnt.extend(learnt)
        return targets > 0

    def samples(self) -> Samples:
        tokens = torch.frombuffer(self._tokens, dtype=torch.int32)
        learnt = torch.frombuffer(self._learnt, dtype=torch.bool)

        def load(ids: list[int]) -> Batch:
            inputs = torch.zeros(len(ids), max(self._lengths[each] for each in ids), dtype=torch.long)
            mask, labels = torch.zeros_like(inputs), torch.full_like(inputs, IGNORED)
            for row, each in enumerate(ids):
                start, length = self._starts[each], self._lengths[each]
                inputs[row, :length] = tokens[start : start + length]
                mask[row, :length] = 1
                following = slice(start + 1, start + length)
                labels[row, : length - 1] = tokens[following].where(learnt[following], IGNORED)
            return {"input_ids": inputs, "attention_mask": mask}, labels

        checksum = hashlib.sha256(self._tokens)
        checksum.update(self._learnt)
        checksum.update(array("i", self._lengths))
        return Samples(range(len(self)), load, checksum.hexdigest()[:16], self._lengths, self._targets)


def tokenize(examples: Iterable[Example], tokenizer: Any, length: int, source: str, quiet: bool) -> Samples:
    corpus = Corpus()
    stream: list[int] = []
    cut: list[str] = []
    dropped: list[str] = []
    roles: dict[str, str] = {}
    for example in examples:
        if isinstance(example, Text):
            # Texts run on into one another, so short ones cost no padding and long ones lose nothing.
            stream += _closed(tokenizer, _encode(tokenizer, example.text)) if example.text.strip() else []
            whole = len(stream) - len(stream) % length
            for start in range(0, whole, length):
                corpus.add(stream[start : start + length], b"\1" * length)
            del stream[:whole]
            continue
        if isinstance(example, Pair):
            tokens, learnt = _pair(tokenizer, example)
        else:
            tokens, learnt = _chat(tokenizer, example)
            for message in example.messages:
                roles.setdefault(message["role"], example.place)
        if not corpus.add(tokens[:length], learnt[:length]):
            dropped.append(example.place)
        elif len(tokens) > length:
            cut.append(example.place)
    corpus.add(stream, b"\1" * len(stream))
    if not corpus:
        cause = f"every answer starts beyond --seq-len {length}. Raise it" if dropped else "it holds no text"
        raise UsageError(f"{source} has nothing to learn from: {cause}.")
    for places, fate in ((cut, "cut short"), (dropped, "left out, as their answers start too late")):
        if places and not quiet:
            warn(f"{len(places)} samples are longer than --seq-len {length} and were {fate}; the first is {places[0]}")
    if not quiet and (odd := next((role for role in roles if role not in _USUAL_ROLES), None)) is not None:
        warn(f"{roles[odd]}: the role {odd!r} is unknown, so it is not learnt and the chat template may leave it out")
    samples = corpus.samples()
    dated = roles and _TODAY.search(tokenizer.get_chat_template())
    return replace(samples, fingerprint=samples.fingerprint + DATE_FIXED) if dated else samples


def _encode(tokenizer: Any, text: str, special: bool = True) -> list[int]:
    return list(tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])


def _closed(tokenizer: Any, tokens: list[int]) -> list[int]:
    end = tokenizer.eos_token_id
    return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]


def _shared_start(one: list[int], other: list[int]) -> int:
    """Where a prefix ends among the tokens of the whole, in which its last token may have merged."""
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _pair(tokenizer: Any, pair: Pair) -> tuple[list[int], bytearray]:
    apart = pair.prompt[-1].isspace() or pair.completion[0].isspace()
    prompt = pair.prompt if apart else pair.prompt + "\n"
    tokens = _closed(tokenizer, _encode(tokenizer, prompt + pair.completion))
    start = _shared_start(_encode(tokenizer, prompt), tokens)
    return tokens, bytearray(start) + b"\1" * (len(tokens) - start)


def _template(tokenizer: Any) -> str:
    """With today's date in it, the samples would differ between time zones, and from yesterday's checkpoint."""
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_CHAT_TEMPLATE
    return _TODAY.sub(lambda call: json.dumps(_FIXED_DAY.strftime(call[2])), tokenizer.get_chat_template())


def _chat(tokenizer: Any, chat: Chat) -> tuple[list[int], bytearray]:
    def render(count: int, prompting: bool = False) -> str:
        try:
            settings = {"chat_template": _template(tokenizer), "add_generation_prompt": prompting}
            return str(tokenizer.apply_chat_template(chat.messages[:count], tokenize=False, **settings))
        except Exception as error:
            raise UsageError(f"{chat.place}: the model's chat template refuses this: {first_line(error)}") from error

    text = render(len(chat.messages))
    tokens = _encode(tokenizer, text, special=False)
    learnt = bytearray(len(tokens))
    end = 0
    for index, message in enumerate(chat.messages):
        content = message["content"].strip()
        found = text.find(content, end)
        if message["role"] != "assistant":
            end = found + len(content) if found >= 0 else end
            continue
        before, through = render(index, prompting=True) if index else None, render(index + 1)
        if before is not None and through.startswith(before) and text.startswith(through):
            start, end = len(before), len(through)
        elif found >= 0:
            # Some templates rewrite earlier turns. Then the answer is its text and the marker after it.
            start, end = found, found + len(content)
            end += max((len(each) for each in tokenizer.all_special_tokens if text.startswith(each, end)), default=0)
        else:
            continue
        first, last = (_shared_start(_encode(tokenizer, text[:at], special=False), tokens) for at in (start, end))
        learnt[first:last] = b"\1" * (last - first)
    if not any(learnt):
        raise UsageError(f"{chat.place}: the model's chat template leaves out every answer here.")
    return tokens, learnt


def synthetic_text(vocabulary: int, length: int, masked: bool) -> Samples:
    """Walks in which each word has four successors, so the loss can fall to ln 4. Word 0 is the mask."""
    generator = torch.Generator().manual_seed(0)
    words = min(vocabulary, _SYNTHETIC_WORDS)
    successors = torch.randint(1, words, (words, 4), generator=generator)
    walks = torch.randint(4, (length, _SYNTHETIC_COUNT), generator=generator)
    walks[0] = torch.randint(1, words, (_SYNTHETIC_COUNT,), generator=generator)
    for position in range(1, length):
        walks[position] = successors[walks[position - 1], walks[position]]
    hidden = (torch.arange(length) + torch.arange(_SYNTHETIC_COUNT)[:, None]) % min(7, length) == 0

    def load(ids: list[int]) -> Batch:
        tokens = walks.T[ids].contiguous()
        if masked:
            return {"input_ids": tokens.masked_fill(hidden[ids], 0)}, tokens.where(hidden[ids], IGNORED)
        labels = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=IGNORED)
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}, labels

    targets = hidden.sum(1).tolist() if masked else [length - 1] * _SYNTHETIC_COUNT
    fingerprint = hashlib.sha256(repr(walks[:, :64].tolist()).encode()).hexdigest()[:16]
    return Samples(range(_SYNTHETIC_COUNT), load, fingerprint, [length] * _SYNTHETIC_COUNT, targets)
