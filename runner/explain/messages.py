"""Finds known phrases in log text, whatever its case, spacing and line wraps.

A phrase that decides for one cause is in the catalogue. Those here are shared by several causes, or only follow from a
cause elsewhere.
"""

import re
import string
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from ..text import printable
from .catalogue import CAUSES

_TO_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_NOT_LETTERS = bytes(set(range(256)) - set(string.ascii_letters.encode()) - {ord("\n")})
_WILDCARDS = {"*": ".{0,160}?", "#": r"\d+"}


def squash(text: str) -> str:
    """Drops case and spaces, so that a message reads the same wherever a terminal or a person wrapped it."""
    return "".join(text.lower().replace("’", "'").split())


def letters(data: bytes) -> bytes:
    """Keeps only letters, in lower case, and newlines: the lines of a training loop then repeat exactly."""
    return data.translate(_TO_LOWER, _NOT_LETTERS)


class Phrase:
    """Text in which `*` stands for any text and `#` for a number."""

    def __init__(self, text: str) -> None:
        pieces = re.split(r"([*#])", squash(text))
        self.anchor = max(pieces, key=len)
        whole_number = r"(?!\d)" if text[-1].isdigit() else ""
        self.pattern = "".join(_WILDCARDS.get(piece) or re.escape(piece) for piece in pieces) + whole_number


class Phrasebook:
    """Many named phrases, searched together."""

    def __init__(self, entries: Iterable[tuple[str, Iterable[str]]]) -> None:
        self._phrases = [(name, Phrase(text)) for name, texts in entries for text in texts]
        self.anchors = frozenset(letters(phrase.anchor.encode()) for _, phrase in self._phrases)

    def find(self, squashed: str, new_from: int = 0) -> Iterator[tuple[str, int]]:
        """The name and start of each phrase that ends after `new_from`."""
        for name, phrase in self._phrases:
            if phrase.anchor in squashed:
                # A match within the new text wins over one that a wildcard stretches back from it.
                pattern = re.compile(phrase.pattern)
                match = pattern.search(squashed, new_from) or pattern.search(squashed)
                if match and match.end() > new_from:
                    yield name, match.start()


class Weight(IntEnum):
    """How near a message is to the cause; the nearest is reported first."""

    CAUSE = 0
    EXCEPTION = 1
    """An exception that the catalogue does not know."""
    REMARK = 2
    """A cause, named only in a warning."""
    SYMPTOM = 3
    VAGUE = 4
    """An exception that only says that a library failed."""
    WAIT = 5
    LOST = 6
    EXIT = 7


class Message(NamedTuple):
    weight: Weight
    candidates: tuple[str, ...]
    """Every cause that it can mean, in the order that holds when the log says no more."""
    phrases: tuple[str, ...]


def _message(weight: Weight, candidates: str, phrases: str) -> Message:
    texts = (text.strip() for line in phrases.splitlines() for text in line.split(" | "))
    return Message(weight, tuple(candidates.split()), tuple(filter(None, texts)))


_DEATH_WORDINGS = (
    "exitcode: -{number}",  # torchrun
    "Signal {number} ({name})",
    "return code = -{number}",  # deepspeed
    "terminated with signal {name}",  # torch.multiprocessing
    "terminated with code -{number}",  # Lightning
    "died with <Signals.{name}",  # subprocess, and so accelerate
    "exited on signal {number}",  # mpirun
    "task #: {words}",  # srun
    "{words} (core dumped)",  # a shell
    "exit code -{number}",
    "exit status -{number}",
    "exit code {status}",  # a shell's or a container's status
    "exit status {status}",
    "exited with code {status}",
    "return code = {status}",
)


def _death_by(name: str, number: int, words: str) -> str:
    """The phrases in which launchers report a signal. `number` is Linux's, and `words` are a shell's name for it."""
    values = {"name": name, "number": number, "status": 128 + number, "words": words}
    return "".join(f"{wording.format(**values)}\n" for wording in _DEATH_WORDINGS)


_RANKS_DISAGREE = "\n".join(
    f"{verb} {among} {whom}"
    for verb in ("differs", "differ", "different", "disagreement", "mismatch", "inconsistent", "out of sync")
    for among in ("across", "between")
    for whom in ("rank", "processes")
)

MESSAGES = {
    "gpu-memory": _message(
        Weight.CAUSE,
        "cuda-oom orphan-holds-gpu",
        """out of memory. Tried to allocate | Error: CUDA out of memory | torch.OutOfMemoryError:
        cuda.OutOfMemoryError: | CUDA error: out of memory | Cuda failure 'out of memory
        Cuda failure # 'out of memory | CUBLAS_STATUS_ALLOC_FAILED | cuda runtime error (2)
        CUDA driver error: out of memory""",
    ),
    "gpu-kernels": _message(
        Weight.CAUSE,
        "gpu-arch-too-new gpu-arch-dropped",
        """no kernel image is available | CUDA capability*is not compatible with the current PyTorch
        Found GPU*cuda capability | Found GPU*compute capability | capability supported by this version of PyTorch
        PyTorch install supports CUDA capabilities""",
    ),
    "cuda-unknown": _message(
        Weight.CAUSE,
        "cuda-broken-after-resume wsl-nccl-cumem gpu-fell-off-bus",
        """CUDA unknown error | cuda runtime error (999) | Cuda failure 999 | Cuda failure 'unknown error
        CUDA error: unknown error | cudaGetDeviceCount*Error 999""",
    ),
    "cuda-start": _message(
        Weight.CAUSE,
        "cuda-did-not-start",
        "CUDA initialization: | Unexpected error from cudaGetDeviceCount | CUDA driver initialization failed",
    ),
    "bad-gpu-call": _message(
        Weight.CAUSE,
        "nccl-too-old",
        "an illegal memory access was encountered | Cuda failure 700 | Cuda failure*'invalid argument",
    ),
    "ranks-disagree": _message(Weight.CAUSE, "collective-mismatch", _RANKS_DISAGREE),
    "missing-member": _message(
        Weight.EXCEPTION,
        "packages-disagree",
        """AttributeError: *has no attribute | TypeError: *got an unexpected keyword argument
        TypeError: *required positional argument | TypeError: *takes*positional argument""",
    ),
    "no-nccl": _message(Weight.CAUSE, "cpu-only-torch native-windows-torch", "doesn't have NCCL built in"),
    "no-space": _message(Weight.CAUSE, "disk-full-checkpoint shm-too-small", "No space left on device"),
    "no-ram": _message(
        Weight.CAUSE,
        "host-oom-kill wsl-memory-cap",
        """Out of memory: Kill*process | invoked oom-killer | oom-kill:constraint | oom-kill event | oom_kill event
        DefaultCPUAllocator: can't allocate memory | systemd-oomd killed""",
    ),
    "shared-memory-gone": _message(
        Weight.CAUSE,
        "logind-removeipc",
        """could not unlink the shared memory file | unable to open shared memory object*No such file
        attaching to shared memory segment*No such file""",
    ),
    "no-checkpoint": _message(
        Weight.CAUSE,
        "no-shared-fs-resume c10d-ignores-node-rank",
        """Can't find a valid checkpoint | No valid checkpoint found in | Error: Checkpoint*not found
        Error: Checkpoint*does not exist | Error: No checkpoint found""",
    ),
    "no-file": _message(
        Weight.CAUSE, "rank-failed path-missing-on-worker no-shared-fs-resume logind-removeipc", "FileNotFoundError:"
    ),
    "file-in-the-way": _message(Weight.CAUSE, "rank-failed", "FileExistsError: | Directory not empty"),
    "no-symbol": _message(Weight.CAUSE, "rank-failed", "undefined symbol: | symbol*version*not defined in file"),
    "arguments": _message(
        Weight.CAUSE,
        "bad-arguments",
        """error: unrecognized arguments | error: the following arguments are required | error: argument -
        error: ambiguous option | error: one of the arguments | not used by the HfArgumentParser
        Error: No such option | Error: Missing option | Error: Missing argument | Error: Invalid value for '
        Error: Got unexpected extra argument | Could not consume arg | Could not override '
        Unknown command line flag | error: invalid choice""",
    ),
    "no-module": _message(Weight.CAUSE, "env-not-activated rank-failed", "ModuleNotFoundError:"),
    "no-nvidia-smi": _message(
        Weight.CAUSE,
        "wsl-nvidia-smi-not-on-path driver-not-loaded",
        """nvidia-smi: command not found | nvidia-smi: not found | command not found: nvidia-smi
        Command 'nvidia-smi' not found | No such file or directory: 'nvidia-smi'""",
    ),
    "truncated": _message(
        Weight.CAUSE, "nccl-settings-differ collective-mismatch nccl-version-mismatch", "message truncated : receiv"
    ),
    "address-family": _message(Weight.CAUSE, "nccl-version-mismatch ifname-not-found", "is neither AF_INET"),
    "relayed": _message(Weight.CAUSE, "tailscale-relay", "via DERP( | direct connection not established"),
    "ssh-handshake": _message(Weight.SYMPTOM, "mtu-blackhole", "expecting SSH2_MSG_KEX"),
    "no-gpu": _message(
        Weight.SYMPTOM,
        """driver-not-loaded driver-library-mismatch cuda-broken-after-resume driver-too-old container-lost-gpu
        cpu-only-torch gpu-fell-off-bus""",
        """only supported with GPUs, no GPUs found | No CUDA GPUs are available | no CUDA-capable device
        deserialize object on a CUDA device but""",
    ),
    "infiniband": _message(
        Weight.SYMPTOM,
        "infiniband-link infiniband-memlock",
        """NET/IB*Got completion | NET/IB*fatal event | Call to ibv_modify_qp failed | Call to ibv_reg_mr*failed
        Call to ibv_create_*failed | Call to ibv_alloc_pd failed | RLIMIT_MEMLOCK is""",
    ),
    "launch-failure": _message(
        Weight.SYMPTOM, "rank-failed gpu-fell-off-bus", "CUDA error: unspecified launch failure"
    ),
    "sigkill": _message(
        Weight.SYMPTOM,
        "host-oom-kill wsl-memory-cap rank-killed",
        _death_by("SIGKILL", 9, "Killed") + "killed by signal: Killed",
    ),
    "sigbus": _message(Weight.SYMPTOM, "shm-too-small rank-killed", _death_by("SIGBUS", 7, "Bus error")),
    "crash": _message(
        Weight.SYMPTOM,
        "rank-killed",
        _death_by("SIGSEGV", 11, "Segmentation fault")
        + _death_by("SIGILL", 4, "Illegal instruction")
        + _death_by("SIGFPE", 8, "Floating point exception")
        + """Error: Segmentation fault | killed by signal: Segmentation fault
        got signal: 2 | Received 2 death signal | SIGINT death signal""",
    ),
    "dial": _message(
        Weight.SYMPTOM,
        """ephemeral-ports-blocked wrong-interface hostname-loopback docker-bridge-network wsl-nat
        hyperv-firewall antivirus-firewall two-nics-same-subnet wifi-client-isolation""",
        """Connect to *<#> failed | connect to *<#> returned | exceeded error retry count
        Call to connect returned | socketStartConnect: exceeded | socketPollConnect: exceeded
        socketPollConnect: Connect to | socketPollConnect poll()
        connectFullMesh failed | timed out connecting | SO_ERROR:
        failed to connect, willRetry | pair.cc:#] connect [ | pair.cc:#] Connect timeout
        socketPollConnect: connect returned | connect [*]:#: Connection refused""",
    ),
    "store-dial": _message(
        Weight.SYMPTOM,
        """rendezvous-port-blocked master-addr-wrong c10d-host-not-recognised node-never-joined wsl-nat
        hyperv-firewall antivirus-firewall wifi-client-isolation rendezvous-host-died peer-hostname-unresolvable""",
        """client socket has timed out | failed to connect to any network address
        connect() timed out. Original timeout | client socket has failed to connect to*errno: 101
        client socket has failed to connect to*errno: 110 | client socket has failed to connect to*errno: 111
        client socket has failed to connect to*errno: 113 | TCP client failed to connect""",
    ),
    "join-timeout": _message(
        Weight.WAIT,
        "node-never-joined rdzv-id-mismatch rendezvous-port-blocked master-addr-wrong",
        "seconds waiting for clients | RendezvousTimeoutError | Timed out initializing process group",
    ),
    "store-timeout": _message(
        Weight.WAIT,
        "slow-rank-timeout node-never-joined rendezvous-port-blocked master-addr-wrong",
        """waitForInput*timed out | wait timeout after #ms | Error: Socket Timeout""",
    ),
    "collective-timeout": _message(
        Weight.WAIT,
        """slow-rank-timeout uneven-inputs collective-mismatch machine-suspended wsl-idle-shutdown mtu-blackhole
        p2p-broken ephemeral-ports-blocked two-nics-same-subnet slow-link tailscale-relay""",
        """caught collective operation timeout | Timed out waiting #ms for | failed to pass monitoredBarrier
        ran for # milliseconds before timing out | Timeout at NCCL work | watchdog got stuck
        Timed out in monitoredBarrier""",
    ),
    "store-lost": _message(
        Weight.WAIT,
        """rendezvous-host-died machine-suspended wsl-idle-shutdown wsl-nat c10d-host-not-recognised
        master-addr-wrong rendezvous-port-blocked""",
        "failed to send a keep-alive heartbeat | RendezvousConnectionError",
    ),
    "peer-gone": _message(
        Weight.LOST,
        "peer-lost uneven-inputs rendezvous-host-died machine-suspended wsl-idle-shutdown",
        """Connection closed by peer [ | gloo*Connection closed by peer | gloo*Connection reset by peer
        gloo*Broken pipe | gloo*Read error | gloo*Socket closed | gloo*Socket unexpectedly closed
        pair.cc*Connection closed | pair.cc*Connection reset | Read error [*]:#: | writev [*]:#:
        RuntimeError: Connection closed by peer | RuntimeError: Connection reset by peer | RuntimeError: Broken pipe
        DistNetworkError*Connection reset | DistNetworkError*Broken pipe | DistStoreError*Connection reset
        Failed to recv, got 0 bytes | recvValue failed | recvValueWithTimeout failed | recvVector failed
        sendBytes failed | TCPStore server has shut down too early | store->get(*got error: Connection reset
        ncclRemoteError | remote process exited | Connection closed by remote peer
        NCCL communicator was aborted | NCCL*Connection reset by peer | socketProgress*Connection reset by peer
        Application timeout caused pair closure | RendezvousClosedError | Error waiting on exit barrier
        got signal: 15 | Received 15 death signal | SIGTERM death signal
        Received a dump signal | Observed flight recorder dump signal""",
    ),
    "abort": _message(
        Weight.EXIT,
        "rank-killed",
        "failed (exitcode: -# | exitcode : -# | return code = -#\n" + _death_by("SIGABRT", 6, "Aborted"),
    ),
    "exit": _message(
        Weight.EXIT,
        "rank-failed",
        "failed (exitcode: # | exitcode : # (pid | exits with return code = # | terminated with exit code #",
    ),
}


@cache
def phrasebook() -> Phrasebook:
    """The phrases of the catalogue under their causes' ids, and those above under their messages' names."""
    decisive = [(cause.id, cause.signs) for cause in CAUSES.values()]
    return Phrasebook(decisive + [(name, message.phrases) for name, message in MESSAGES.items()])


def weight_of(name: str) -> Weight:
    return MESSAGES[name].weight if name in MESSAGES else Weight.CAUSE


def is_consequence(exception_text: str) -> bool:
    """Whether the error only says that a peer went away, or that a wait for one ran out."""
    weights = {weight_of(name) for name, _ in phrasebook().find(squash(printable(exception_text)))}
    return Weight.CAUSE not in weights and bool(weights & {Weight.WAIT, Weight.LOST})
