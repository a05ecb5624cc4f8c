"""What kind of line this is, judged from the line alone."""

import re
from typing import NamedTuple

from ..text import printable

# Indentation is counted in spaces. Editors and chat programs add characters that have no width.
_SPACING = {ord("\t"): "    ", **dict.fromkeys([*range(0x200B, 0x2010), 0xFEFF], "")}

_LEVELS = r"(?!(?i:error|warn|info|debug|fatal|note|step|epoch|iter|loss))"
_PREFIX = re.compile(
    rf"""(?:
        \[(?:rank|default)(?P<rank>\d+)\]:\ ?           # torch's exception hook, torchrun --tee
      | \[\d+,(?P<mpi_rank>\d+)\]<std(?:out|err)>:\ ?   # mpirun --tag-output
      | \ {{0,3}}(?P<task>\d{{1,4}}):\                  # srun --label
      | \[?\d{{4}}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d[\d.,]*(?:Z|[+-]\d\d:?\d\d)?\]?\ ?
      | [A-Z][a-z]{{2}}\ [\ \d]\d\ \d\d:\d\d:\d\d\ (?P<journal>[\w.-]+)\ (?=[\w.-]+(?:\[\d+\])?:\ )
      | {_LEVELS}(?P<pdsh>\d+\.\d+\.\d+\.\d+|(?:node|worker|host|gpu)(?:-[a-z\d]+|\d+)):\ (?=\D)
      | {_LEVELS}(?P<column>[A-Za-z][\w.-]*)(?:\ +(?P<column_rank>\d+))?\ +[|│]\ ?   # compose, rankdeck logs
      | \(\w+\ pid=\d+[^)]{{0,40}}\)\                   # Ray
    )""",
    re.VERBOSE,
)
_HOST = re.compile(
    r"(?:^|\s)([\w.-]+):\d+:\d+ \[\d+\] .{0,80}NCCL |^\s*host\s+: ([\w.-]+)\s*$|The node '([\w.-]+?)_\d+_\d+'"
)

TRACEBACK = "Traceback (most recent call last)"
FRAME = re.compile(r'\s*File "[^"]+", line \d+')
_NAMED_ERROR = r"(?:[A-Za-z_]\w*\.)*(?:[A-Z]\w*(?:Error|Exception|Interrupt)|Exception)"
_EXCEPTION = re.compile(rf"\s*(?:{_NAMED_ERROR}(?:: (?![\d.e+-]+\s*$)|:?\s*$)|what\(\): )")
_ANY_EXCEPTION = re.compile(r"\s*(?:(?:\w+\.)+\w+|_?[A-Z]+[a-z]\w*)(?:: |:?$)")
_ERROR_LEVEL = re.compile(
    r"\[E\d* |^E\d{4} |\bERROR\b(?![_=]| rate)|\b(?:CRITICAL|FATAL)\b|NCCL WARN"
    r"|^(?:[\w./-]+: )?(?:[Ee]rror|[Ff]atal): (?![\d.e+-]+\s*$)"
    r"|terminate called|Fatal Python error|Segmentation fault|Bus error|\(core dumped\)|: command not found"
    r"|^Could not load (?:library|symbol)|^Unable to load any of|symbol lookup error|Assertion `.*[`'] failed"
    r"|^Killed\s*$|: line \d+: +\d+ Killed"
)
_NO_ERROR = re.compile(r"libibverbs|NET/(?:Plugin|IB)|=\W?ERROR|['\"]ERROR['\"]|(?i:level)\W+ERROR")
_ERROR_HINT = re.compile(r"rror|RROR|xception|nterrupt|raceback|E\d* |WARN|FATAL|CRITICAL|atal|what\(|"
                         r"terminate|fault|dumped|not found|Killed| load |Assertion")  # fmt: skip
RUN_ENDED = re.compile(r"failed \(exitcode|ChildFailedError|closing signal SIG|death signal|exits with return code")
LAUNCHER_LINE = re.compile(
    r"torch[./]distributed[./](?:elastic|run|launch)|\[launch\.py|^[=*-]{5,}|FAILED$|^rankdeck: |^terminate called"
)
PROGRESS = re.compile(
    r"(?i)\b(?:step|iter|iteration|epoch|batch|global_step|(?:\w+[_/])?loss)['\"]?[ :=\[]+\d|\d(?:it/s|s/it)\b"
)
FINISHED = re.compile(r"(?i)\b(?:done|finished|succeeded|successfully|completed?|train_runtime)\b")
PREPARING = re.compile(
    r"(?i)tokeniz|tokenis|download|preprocess|saving|evaluating|loading|extracting|preparing|examples/s"
)
CONNECTED = re.compile(
    r"has connected to|is connected to \d+ peer|Init COMPLETE|Rendezvous complete|SSH2_MSG_NEWKEYS|"
    r"pong from .* via \[?\d|(?i:\b(?:process group|distributed) initiali[sz]ed)"
)


class Line(NamedTuple):
    """A printable line, without what launchers and log collectors put before it."""

    text: str
    rank: str | None
    node: str | None


def split_prefix(raw: str) -> Line:
    text = raw if raw.isprintable() else printable(raw).translate(_SPACING)
    rank = node = None
    position = 0
    while match := _PREFIX.match(text, position):
        rank = match["rank"] or match["mpi_rank"] or match["task"] or match["column_rank"] or rank
        node = node or match["journal"] or match["pdsh"] or match["column"]
        position = match.end()
    return Line(text[position:].rstrip(), rank, node)


def host_named(text: str) -> str | None:
    """The machine that NCCL or torchrun says it is running on."""
    match = _HOST.search(text)
    return match[match.lastindex or 0].rstrip(".") if match else None


def is_exception(text: str, after_frames: bool = False) -> bool:
    """Whether the line states an exception. Its name must sound like an error's, unless it follows a traceback."""
    return bool(_EXCEPTION.match(text) or (after_frames and _ANY_EXCEPTION.match(text) and not PROGRESS.match(text)))


def is_error_line(text: str) -> bool:
    """Whether the line starts or states an error. Warnings that healthy jobs print do not."""
    if not _ERROR_HINT.search(text):
        return False
    body = split_prefix(text).text
    if TRACEBACK in body or is_exception(body):
        return True
    return bool(_ERROR_LEVEL.search(body)) and not _NO_ERROR.search(body)
