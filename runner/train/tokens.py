"""Examples as tokens, with labels only on what the model should learn to write."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from . import corpus
from .cells import Notes
from .chat_template import ChatTemplate, shared_start
from .corpus import Tokenized
from .errors import UsageError
from .examples import Chat, Example, Pair, Text
from .task import IGNORED, TEXT_READING, Batch, Samples

_SYNTHETIC_COUNT = 8192
_SYNTHETIC_WORDS = 512


def tokenize(
    examples: Iterable[Example],
    tokenizer: Any,
    length: int,
    source: str,
    notes: Notes,
    fixed_stops: set[int] | None = None,
) -> Samples:
    """`fixed_stops` are the only tokens on which the final model can stop, where it cannot be given others."""
    cutter = _Cutter(tokenizer, length, notes, fixed_stops)
    samples = corpus.store(cutter.samples(examples))
    if not samples.ids:
        raise UsageError(f"{source} has nothing to learn from: {'; '.join(notes.lines()) or 'it holds no text'}.")
    return replace(samples, fingerprint=samples.fingerprint + TEXT_READING, stops=cutter.stops)


class _Cutter:
    """Turns examples into samples of at most `length` tokens, each with something to predict."""

    def __init__(self, tokenizer: Any, length: int, notes: Notes, fixed_stops: set[int] | None) -> None:
        self._tokenizer, self._length, self._notes, self._fixed_stops = tokenizer, length, notes, fixed_stops
        self.stops: set[int] = {tokenizer.eos_token_id} - {None}

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    def samples(self, examples: Iterable[Example]) -> Iterator[Tokenized]:
        length = self._length
        stream: list[int] = []
        for example in examples:
            if not isinstance(example, Text):
                yield from self._answered(example)
                continue
            # Texts run on into one another, so short ones cost no padding and long ones lose nothing.
            for tokens in self._text(example):
                stream += tokens
                whole = len(stream) - len(stream) % length
                yield from ((stream[start : start + length], b"\1" * length) for start in range(0, whole, length))
                del stream[:whole]
        if len(stream) > 1:
            yield stream, b"\1" * len(stream)

    def _text(self, text: Text) -> Iterator[list[int]]:
        tokenizer = self._tokenizer
        tokens = encode(tokenizer, text.text) if text.text.strip() else []
        for piece in text.rest:
            yield tokens[:-1] if tokens[-1:] == encode(tokenizer, "a")[-1:] == [tokenizer.eos_token_id] else tokens
            # After a word, since some tokenizers put a space before the start of a text.
            tokens = encode(tokenizer, f"a{piece}", special=False) if piece.startswith(" ") else []
            tokens = tokens[len(encode(tokenizer, "a", special=False)) :] or encode(tokenizer, piece, special=False)
        if tokens:
            yield _closed(tokenizer, tokens)

    def _answered(self, example: Pair | Chat) -> Iterator[Tokenized]:
        length = self._length
        tokens, learnt = _pair(self._tokenizer, example) if isinstance(example, Pair) else self._chat(example)
        # Nothing predicts the first token.
        if not any(learnt[1:length]):
            remark = f"a sample whose answer starts beyond --seq-len {length} is left out. Raise it to keep this"
            self._notes.add(remark, example.place)
            return
        if len(tokens) > length:
            self._notes.add(f"a sample longer than --seq-len {length} is cut short", example.place)
        yield tokens[:length], learnt[:length]

    def _chat(self, chat: Chat) -> tuple[list[int], bytearray]:
        tokenizer, written = self._tokenizer, self._template.write(chat, self._notes)
        encoded = [encode(tokenizer, tag, special=False) for tag in written.stops]
        stops = {tokens[0] for tokens in encoded if len(tokens) == 1}
        self.stops |= stops
        text, spans, end_of_text = written.text, written.learnt, tokenizer.eos_token
        usable = stops if self._fixed_stops is None else stops & {tokenizer.eos_token_id, *self._fixed_stops}
        if not usable and end_of_text:
            # The template ends an answer with nothing that would stop the model, so the end of the text is learnt too.
            start, end = spans.pop()
            text, spans = text[:end] + end_of_text, [*spans, (start, end + len(end_of_text))]
        tokens = encode(tokenizer, text, special=False)
        learnt = bytearray(len(tokens))
        for span in spans:
            first, last = (shared_start(encode(tokenizer, text[:at], special=False), tokens) for at in span)
            learnt[first:last] = b"\1" * (last - first)
        return tokens, learnt


def encode(tokenizer: Any, text: str, special: bool = True) -> list[int]:
    return list(tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])


def _closed(tokenizer: Any, tokens: list[int]) -> list[int]:
    end = tokenizer.eos_token_id
    return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]


def prompt_of(pair: Pair) -> str:
    """The prompt, with a line break after it unless white space already parts it from the completion."""
    return pair.prompt if pair.prompt[-1].isspace() or pair.completion[:1].isspace() else pair.prompt + "\n"


def _pair(tokenizer: Any, pair: Pair) -> tuple[list[int], bytearray]:
    prompt = prompt_of(pair)
    tokens = _closed(tokenizer, encode(tokenizer, prompt + pair.completion))
    # The prompt's last token may have merged with the completion's first.
    start = shared_start(encode(tokenizer, prompt), tokens)
    return tokens, bytearray(start) + b"\1" * (len(tokens) - start)


def synthetic_text(vocabulary: int, length: int, masked: bool) -> Samples:
    """Walks in which each word has four successors, so the loss can fall to ln 4. Word 0 is the mask."""
    generator = torch.Generator().manual_seed(0)
    words = min(vocabulary, _SYNTHETIC_WORDS)
    successors = torch.randint(1, words, (words, 4), generator=generator)
    walks = torch.randint(4, (length, _SYNTHETIC_COUNT), generator=generator, dtype=torch.int16)
    walks[0] = torch.randint(1, words, (_SYNTHETIC_COUNT,), generator=generator)
    for position in range(1, length):
        walks[position] = successors[walks[position - 1].long(), walks[position].long()]
    period = min(7, length)
    hidden = ((torch.arange(length) + torch.arange(period)[:, None]) % period == 0)[
        torch.arange(_SYNTHETIC_COUNT) % period
    ]

    def load(ids: list[int]) -> Batch:
        tokens = walks.T[ids].long().contiguous()
        if masked:
            return {"input_ids": tokens.masked_fill(hidden[ids], 0)}, tokens.where(hidden[ids], IGNORED)
        labels = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=IGNORED)
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}, labels

    targets = hidden.sum(1).tolist() if masked else [length - 1] * _SYNTHETIC_COUNT
    fingerprint = hashlib.sha256(repr(walks[:, :64].tolist()).encode()).hexdigest()[:16]
    return Samples(range(_SYNTHETIC_COUNT), load, fingerprint, [length] * _SYNTHETIC_COUNT, targets)
