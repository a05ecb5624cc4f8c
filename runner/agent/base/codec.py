"""Turns dataclasses into JSON values and back, checking every field against its annotation.

Unknown fields are ignored and missing ones take their defaults, so that releases can read each other. For the
same reason, a Literal that lists "unknown" reads any text that it does not list as that.
"""

import contextlib
import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar, cast

T = TypeVar("T")
Decoder = Callable[[Any, Sequence[bytes]], Any]
_LARGEST_NUMBER = 1 << 64


class Malformed(ValueError):
    """The data does not have the shape that was expected."""


def dumps(value: object, blobs: list[bytes] | None = None) -> bytes:
    """JSON for `value`. Any bytes in it are moved to `blobs` and stand as their index."""

    def plain(item: object) -> object:
        if isinstance(item, bytes) and blobs is not None:
            blobs.append(item)
            return len(blobs) - 1
        if dataclasses.is_dataclass(item):
            return {name: getattr(item, name) for name in item.__dataclass_fields__}
        raise TypeError(f"cannot encode {type(item).__name__}")

    return json.dumps(value, default=plain, separators=(",", ":")).encode()


def parse(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"not JSON: {error}") from None


def loads(kind: type[T], data: bytes) -> T:
    return cast(T, decode(kind, parse(data)))


def reports(kind: type[T], output: bytes, marker: str) -> list[T]:
    """What a probe reported amid its other `output`: the JSON that follows each `marker`, where it fits `kind`."""
    found = []
    for rest in output.split(marker.encode())[1:]:
        with contextlib.suppress(Malformed):
            found.append(loads(kind, rest.partition(b"\n")[0]))
    return found


def decode(kind: Any, value: object, blobs: Sequence[bytes] = ()) -> Any:
    """The JSON `value` as an instance of the annotation `kind`."""
    try:
        return _decoder(kind)(value, blobs)
    except (TypeError, IndexError) as error:
        raise Malformed(str(error)) from None


def _expect(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise Malformed(f"expected {kinds[0].__name__}, got {type(value).__name__}")
    return value


def _number(value: Any, *kinds: type) -> Any:
    # Written this way round, the test also rejects NaN.
    if not abs(_expect(value, *kinds)) <= _LARGEST_NUMBER:
        raise Malformed("number out of range")
    return value


def _one_of(value: Any, choices: tuple[Any, ...]) -> Any:
    if value in choices:
        return value
    if isinstance(value, str) and "unknown" in choices:
        return "unknown"
    raise Malformed(f"expected one of {choices}")


def _fixed_tuple(parts: list[Decoder], value: Any, blobs: Sequence[bytes]) -> tuple[Any, ...]:
    if len(_expect(value, list)) != len(parts):
        raise Malformed(f"expected {len(parts)} items")
    return tuple([part(item, blobs) for part, item in zip(parts, value, strict=True)])


@functools.cache
def _decoder(kind: Any) -> Decoder:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda value, _: value
    if kind is float:
        return lambda value, _: _number(value, float, int)
    if kind is int:
        return lambda value, _: _number(value, int)
    if kind in (str, bool, types.NoneType):
        return lambda value, _: _expect(value, kind)
    if kind is bytes:
        return lambda value, blobs: blobs[_expect(value, int)]
    if origin is Literal:
        return lambda value, _: _one_of(value, arguments)
    if origin in (types.UnionType, typing.Union):
        (present,) = (_decoder(choice) for choice in arguments if choice is not types.NoneType)
        return lambda value, blobs: None if value is None else present(value, blobs)
    if origin in (dict, Mapping):
        entry = _decoder(arguments[1])
        return lambda value, blobs: {key: entry(item, blobs) for key, item in _expect(value, dict).items()}
    if origin is list or (origin is tuple and arguments[-1] is ...):
        element = _decoder(arguments[0])
        return lambda value, blobs: origin([element(item, blobs) for item in _expect(value, list)])
    if origin is tuple:
        return functools.partial(_fixed_tuple, [_decoder(part) for part in arguments])
    return _dataclass_decoder(kind)


def _dataclass_decoder(kind: Any) -> Decoder:
    decoders = {name: _decoder(hint) for name, hint in typing.get_type_hints(kind).items()}
    return lambda value, blobs: kind(
        **{name: decoders[name](item, blobs) for name, item in _expect(value, dict).items() if name in decoders}
    )
