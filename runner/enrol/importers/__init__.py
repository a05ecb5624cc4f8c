"""Turns what users launch with today into nodes and a job. Nothing is run, and no machine is contacted."""

import re
from pathlib import Path

from ...errors import UsageError
from ...text import printable
from .accelerate import read_accelerate
from .hostfile import read_hostfile
from .model import Imported
from .torchrun import read_torchrun

_LAUNCH = re.compile(
    r"\b(torchrun|deepspeed|srun)[ \t\u00a0\\\"')]+(?!slots)\S|[=/ ]torchrun\b(?! +slots)"
    r"|torch\.distributed\.(run|launch)|accelerate([ \t\u00a0-]+|\.commands\.)launch|deepspeed\.launcher"
)
_ACCELERATE = re.compile(
    r"(?m)(^|[{,])[ \t\u00a0]*[\"']?(compute_environment|distributed_type|num_processes|num_machines)[\"']?\s*:"
)
_OTHER_LAUNCHER = re.compile(r"\b(mpirun|mpiexec|horovodrun) +(-|\S+\.py)")


def read_import(text: str, source: str, root: Path) -> Imported:
    """Reads any of the formats, which it tells from the content. `root` is the project's folder."""
    # A terminal's transcript keeps the colours of its prompts.
    text = printable(text)
    uncommented = re.sub(r"(?m)^[ \t]*#.*", "", text.replace("\\\n", " "))
    if _ACCELERATE.search(uncommented):
        return read_accelerate(text, source)
    if _LAUNCH.search(uncommented):
        return read_torchrun(text, source, root)
    if other := _OTHER_LAUNCHER.search(uncommented):
        raise UsageError(
            f"{source} starts {other[1]}, whose command line is not read.",
            'Import its hostfile or config, with --command "train.py --epochs 3".',
        )
    return read_hostfile(text, source)
