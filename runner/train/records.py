"""Rows from text, JSON Lines, JSON and CSV files, each with the place that an error would name."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import hub
from .errors import UsageError

Row = tuple[str, dict[str, Any] | str]
"""Where it is from, and its columns or, for a text file, all its text."""

_TEXT = ("", ".txt", ".text", ".md", ".rst")
_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")
_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_HELD_OUT = {"dev", "eval", "test", "val", "valid", "validation"}
# As a chat assistant hands data over. The groups keep the line numbers.
_FENCED = re.compile(r"(\s*)```\w*(\n.*)```\s*", re.DOTALL)
_LINES_ABOVE_HEADER = 20
_NO_DELIMITER = "\x1f"


def read_source(name: str, config: str | None, is_header: Callable[[list[str]], bool]) -> list[Iterator[Row]]:
    """The rows of a file, a folder or a datasets name; and then its held-out rows, if it has them."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix != ".parquet":
        return [read_file(path, is_header)]
    if path.is_dir() and not hub.is_datasets_folder(path):
        return [(row for file in _files_in(path) for row in read_file(file, is_header))]
    if path.suffix.lower() in _TEXT[1:] + _JSON + _TABLES:
        hub.must_exist(name)
    splits = hub.load_splits(str(path) if path.exists() else name, config)
    return [
        _numbered(split, f"{name}, {title}")
        for split, title in zip(splits, ("training", "held-out"), strict=True)
        if split is not None
    ]


def _numbered(split: Any, title: str) -> Iterator[Row]:
    return ((f"{title} row {number}", row) for number, row in enumerate(split, 1))


def named_as_held_out(name: str) -> list[Path]:
    """The files of a folder whose names suggest that they were not meant for training."""
    folder = Path(name).expanduser()
    if not folder.is_dir() or hub.is_datasets_folder(folder):
        return []
    return [path for path in _files_in(folder) if _HELD_OUT & {path.stem.lower(), *path.relative_to(folder).parts}]


def _files_in(folder: Path) -> list[Path]:
    files = sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and path.suffix.lower() in _TEXT[1:] + _JSON + _TABLES
        and path.stem.upper() not in ("README", "LICENSE")
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not files:
        raise UsageError(f"{folder} holds no .txt, .md, .jsonl, .json, .csv or .tsv files.")
    return files


def read_file(path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix not in _TEXT + _JSON + _TABLES:
        raise UsageError(f"{path} is of an unknown kind. Save it as .txt, .jsonl, .json, .csv or .tsv.")
    text = _decode(path)
    if suffix not in _TEXT and (fenced := _FENCED.fullmatch(text)):
        text = fenced[1] + fenced[2]
    if not text.strip():
        raise UsageError(f"{path} is empty. Fill it or leave it out.")
    if suffix in _JSON:
        yield from _json_rows(path, text)
    elif suffix in _TABLES:
        yield from _table_rows(path, text, is_header)
    else:
        yield str(path), text.strip("\n")


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    encoding = next((name for mark, name in _ENCODINGS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from error
    text = re.sub(r"\r*\n|\r", "\n", text).removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{path}, line {line}: a NUL character is not text. Remove it, or save the file as UTF-8.")
    return text


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """Objects one after another, on one line each or several, or in one array."""
    decoder = json.JSONDecoder()
    gap = re.compile(r"[\s,\ufeff]*")
    start = len(text) - len(text.lstrip())
    in_array = text[start] == "["
    position, counted, line = start + in_array, 0, 1
    while (match := gap.match(text, position)) and (position := match.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if in_array and text[position] == "]":
            in_array, position = False, position + 1
            continue
        place = f"{path}, line {line}"
        try:
            row, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{place}: the JSON that starts here {_json_fault(error)}") from error
        if not isinstance(row, dict):
            raise UsageError(f'{place}: expected an object, such as {{"text": "..."}}.')
        yield place, row
    if in_array:
        raise UsageError(f"{path}, line {line}: the array is not closed. Is the file cut short?")


def _json_fault(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "has too long a number, or is nested too deeply."
    reason = error.msg.removesuffix(" at").removesuffix(" starting")
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return (
        f"is not valid: {reason} at line {error.lineno}, column {error.colno}{f' ({found!r})' if found else ''}. "
        "JSON allows no comments, single quotes or trailing commas, and a line break in text is written \\n."
    )


def _find_header(lines: list[str], is_header: Callable[[list[str]], bool]) -> tuple[int, str] | None:
    """Spreadsheets put titles above the header, and choose the delimiter by locale."""
    for number, line in enumerate(lines[:_LINES_ABOVE_HEADER]):
        for delimiter in sorted(",;\t|", key=lambda each: -line.count(each)):
            if is_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                # With one column there is nothing to divide, and spreadsheets may leave its commas unquoted.
                return number, delimiter if delimiter in line else _NO_DELIMITER
    return None


def _table_rows(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text).readlines()
    found = _find_header(lines, is_header)
    if found is None:
        raise UsageError(
            f"{path}, line 1: found no header with a text column, or prompt and completion, in "
            f"{lines[0].strip()[:80]!r}. Add one, or give --text-column, "
            "or --prompt-column and --completion-column."
        )
    above, delimiter = found
    header = next(csv.reader([lines[above]], delimiter=delimiter, skipinitialspace=True))
    # Only a header written as "a, b" shows that the space after a delimiter is not part of the text.
    spaced = f"{delimiter} " in lines[above]
    reader = csv.reader(lines[above + 1 :], delimiter=delimiter, skipinitialspace=spaced, strict=True)
    named = [name.strip().lower() for name in header if name.strip()]
    if len(set(named)) < len(named):
        raise UsageError(f"{path}, line {above + 1}: two columns have the same name. Rename one.")
    width = max(at for at, name in enumerate(header) if name.strip()) + 1
    while True:
        place = f"{path}, line {above + reader.line_num + 2}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UsageError(f"{place}: a quote is not closed, or not doubled inside a cell ({error}).") from error
        if cells is None:
            return
        if not "".join(cells).strip() or cells == header:
            continue
        if len(cells) < width or "".join(cells[len(header) :]).strip():
            raise UsageError(
                f"{place}: expected {width} cells, but found {len(cells)}. "
                f"Put quotes round text that holds {delimiter!r} or a line break."
            )
        yield place, dict(zip(header, cells, strict=False))
