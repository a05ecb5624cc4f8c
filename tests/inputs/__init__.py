"""Model-written files of the kinds that users have, each with its right value."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent


def each_input(prefix):
    """Runs a test with the `text` of every such file, and its `case` from expected.json."""
    cases = json.loads((FOLDER / "expected.json").read_text())
    names = [name for name in cases if name.startswith(prefix)]
    assert names
    values = [((FOLDER / name).read_text(encoding="utf-8"), cases[name]) for name in names]
    return pytest.mark.parametrize(("text", "case"), values, ids=names)
