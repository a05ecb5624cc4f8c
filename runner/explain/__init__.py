"""Reads torchrun, NCCL and Gloo logs and ranks the causes of a failure.

`stream` picks the lines of a file that can matter, `reader` turns lines into clues and exceptions,
`candidates` weighs the causes behind a clue, and `ranking` orders the findings.
"""

from .explainer import Explainer, explain_stream
from .lines import is_error_line
from .messages import is_consequence

__all__ = ["Explainer", "explain_stream", "is_consequence", "is_error_line"]
