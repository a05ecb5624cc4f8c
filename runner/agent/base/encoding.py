"""Reads the byte order mark of a text file. It imports nothing of rankdeck, as the trainer is shipped with it too."""

import codecs


def encoding_of(start: bytes) -> str:
    """UTF-16 if the file starts with its mark, as PowerShell saves it, else UTF-8. The mark stays in the text."""
    return {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(start[:2], "utf-8")


def decode(data: bytes, errors: str = "strict") -> str:
    """A whole file as text, without its byte order mark."""
    return data.decode(encoding_of(data), errors).removeprefix("\ufeff")
