"""Names the encoding of a text file. It imports nothing of rankdeck, as the trainer is shipped with it too."""

import codecs


def encoding_of(start: bytes) -> str:
    """The codec for a file that begins with `start` (4 bytes are enough). The byte order mark is left in the text.

    PowerShell saves UTF-16 with a mark. wsl.exe writes none, and shows itself by the zero byte in its first character.
    """
    if start.startswith(codecs.BOM_UTF32_LE):
        return "utf-32-le"
    if start.startswith(codecs.BOM_UTF32_BE):
        return "utf-32-be"
    zeros = [byte == 0 for byte in start[:2]]
    if start.startswith(codecs.BOM_UTF16_LE) or zeros == [False, True]:
        return "utf-16-le"
    if start.startswith(codecs.BOM_UTF16_BE) or zeros == [True, False]:
        return "utf-16-be"
    return "utf-8"


def decode(data: bytes, errors: str = "strict") -> str:
    """A whole file as text, without its byte order mark."""
    return data.decode(encoding_of(data), errors).removeprefix("\ufeff")
