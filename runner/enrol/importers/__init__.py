"""Turns what users launch with today into nodes and a job. Nothing is run, and no machine is contacted."""

import re

from ...errors import UsageError
from ...text import printable
from .accelerate import read_accelerate
from .hostfile import read_hostfile
from .model import Imported
from .torchrun import read_torchrun

_TORCHRUN = re.compile(r"torchrun[ \t\u00a0\\]+(?!slots)\S|torch\.distributed\.(run|launch)")
_ACCELERATE = re.compile(
    r"(?m)(^|[{,])[ \t\u00a0]*[\"']?(compute_environment|distributed_type|num_processes|num_machines)[\"']?\s*:"
)
_OTHER_LAUNCHER = re.compile(r"\b(accelerate launch|deepspeed|mpirun|mpiexec|horovodrun) +(-|\S+\.py)")


def read_import(text: str, source: str) -> Imported:
    """The format is told from the content."""
    # A terminal's transcript keeps the colours of its prompts.
    text = printable(text)
    uncommented = re.sub(r"(?m)^[ \t]*#.*", "", text.replace("\\\n", " "))
    if _ACCELERATE.search(uncommented):
        return read_accelerate(text, source)
    if _TORCHRUN.search(uncommented):
        return read_torchrun(text, source)
    if other := _OTHER_LAUNCHER.search(uncommented):
        raise UsageError(
            f"{source} starts {other[1]}, whose command line is not read.",
            'Import its hostfile or config, with --command "train.py --epochs 3".',
        )
    return read_hostfile(text, source)
