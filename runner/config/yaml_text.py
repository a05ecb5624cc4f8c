"""Reads a YAML or JSON document that a user wrote."""

import re
from typing import Any

import yaml

from ..errors import UsageError


def parse_yaml(text: str, source: str) -> Any:
    """Every scalar stays text, so that Python 3.10 does not become 3.1."""
    # What copying from a web page leaves behind.
    text = re.sub(r"(?m)^```.*", "", text).replace("\u00a0", " ")
    try:
        # JSON may be indented with tabs, which YAML forbids.
        return yaml.load(text.expandtabs() if text.lstrip().startswith("{") else text, Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        raise UsageError(
            f"{source}{f', line {mark.line + 1}' if mark else ''} is not valid YAML: "
            f"{getattr(error, 'problem', None) or 'it cannot be read'}.",
            "Check the quotes, and indent with spaces.",
        ) from None
