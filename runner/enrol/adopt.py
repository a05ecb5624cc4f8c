"""`import`: an existing launch, into a new cluster.toml or onto the end of one."""

import dataclasses
import re
from pathlib import Path

from ..config import FILE_NAME, load_config
from ..errors import UsageError
from ..reporting import Report
from ..text import plural, printable
from . import write
from .first_job import first_command, training_scripts
from .importers.accelerate import read_accelerate
from .importers.hostfile import read_hostfile
from .importers.model import Imported
from .importers.tables import Additions, own_names, to_tables
from .importers.torchrun import read_torchrun

_LAUNCH = re.compile(
    r"\b(torchrun|deepspeed|srun)[ \t\u00a0\\\"')]+(?!slots)\S|[=/ ]torchrun\b(?! +slots)"
    r"|torch\.distributed\.(run|launch)|accelerate([ \t\u00a0-]+|\.commands\.)launch|deepspeed\.launcher"
)
_ACCELERATE = re.compile(
    r"(?m)(^|[{,])[ \t\u00a0]*[\"']?(compute_environment|distributed_type|num_processes|num_machines)[\"']?\s*:"
)
_OTHER_LAUNCHER = re.compile(r"\b(mpirun|mpiexec|horovodrun) +(-|\S+\.py)")


def adopt(text: str, source: str, path: Path, given: Additions, report: Report, *, dry_run: bool = False) -> str:
    """Imports `text` into the cluster.toml at `path`. Returns the text that was added, or would be."""
    path = path / FILE_NAME if path.is_dir() else path
    root = path.absolute().parent.resolve()
    existing = load_config(path) if path.exists() else None
    imported = _read(text, source, root)
    # A hostfile says nothing of a job, so a project that has one gets no other.
    wants_job = imported.job or given.job or given.launcher or not (existing and existing.jobs)
    if wants_job and given.command is None and "command" not in imported.job:
        command, why = first_command(scripts := training_scripts(root))
        # The imported settings need a job to go into.
        if command is None and (imported.job or given.job or given.launcher):
            raise UsageError(f"{', '.join(scripts)} could each be the training script.", "Name one with --command.")
        given = dataclasses.replace(given, command=command)
        imported.note(why)
    tables = dataclasses.replace(to_tables(imported, given, existing, own_names()), name=root.name or None)
    _, addition = write.save(path, tables, dry_run=True)
    for note in imported.notes:
        report(note)
    added = [f"{plural(len(tables.nodes), 'node')} ({', '.join(tables.nodes)})"] if tables.nodes else []
    added += [f"the job {job}" for job in tables.jobs]
    if not added:
        report(f"{path} has all those machines already, and is left as it is.")
    elif not dry_run:
        write.save(path, tables)
        report(f"{'Added' if existing else 'Wrote'} {' and '.join(added)} to {path}. Next: rankdeck doctor")
    return addition


def _read(text: str, source: str, root: Path) -> Imported:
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
