"""Follows one log line by line, and notes its clues, exceptions and progress."""

import re
from collections import deque
from dataclasses import dataclass, field

from . import lines
from .lines import Line
from .messages import phrasebook, squash
from .notes import Clue, Event, Kept, Log, Notes, Raised
from .stream import has_keyword

_WRAPPED_LINES = 5
"""How many further lines a message may take."""
_FULL_LINE = 60
"""A shorter line was not wrapped."""
_LOOK_BACK = 240
_TRACEBACK_LINES = 40
_MAX_VOICES = 1024
_CHAINED = re.compile(r"During handling of the above|was the direct cause of|Original Traceback")
_IGNORED = re.compile(r"Exception ignored |--- Logging error ---")
_LAUNCHER_REPORT = re.compile(r"ChildFailedError|ProcessExitedException|ProcessRaisedException")
_SHELL_KILLED = re.compile(r"^Killed$|: line \d+: +\d+ Killed|^\[\d+\][+-]? +(?:\d+ )?[Kk]illed")
_LONG_NUMBER = re.compile(r"\d{4,}")
_LAST_ERROR = "Last error:"
_NO_DETAIL = re.compile(r"^Exception raised from|NCCL INFO|^\[[WE]\d")
_DIGIT = re.compile(r"\d")


@dataclass
class _Voice:
    """The state of one rank's output, which is interleaved with that of others."""

    log: Log
    rank: str | None
    recent: deque[str] = field(default_factory=lambda: deque(maxlen=_WRAPPED_LINES))
    squashed: str = ""
    traceback: deque[str] = field(default_factory=lambda: deque(maxlen=_TRACEBACK_LINES))
    frames: str = ""
    frame_indent: int | None = None
    margin: str = ""
    """What stood before "Traceback", digits blanked: a prefix of a kind that `split_prefix` does not know."""
    link: str = ""
    """The sentence that ties the coming exception to `raised`."""
    ignoring: bool = False
    raised: Raised | None = None
    since_raised: int = 0
    since_error: int = _WRAPPED_LINES + 1
    open_clues: list[tuple[Clue, int]] = field(default_factory=list)


def _is_source(voice: _Voice, indent: int, body: str) -> bool:
    return voice.frame_indent is not None and (indent > voice.frame_indent or body.startswith("raise "))


def _note_detail(voice: _Voice, text: str) -> None:
    """Keeps the line after an exception that says what went wrong, where the exception itself does not."""
    if not (raised := voice.raised) or not 0 < voice.since_raised <= _WRAPPED_LINES or not voice.recent:
        return
    previous = voice.recent[-1]
    goes_on = voice.since_raised == 1 and previous.endswith(":")
    is_other = _NO_DETAIL.search(text) or lines.LAUNCHER_LINE.search(text) or lines.RUN_ENDED.search(text)
    if (previous.endswith(_LAST_ERROR) or goes_on) and not (raised.detail or is_other):
        raised.detail = text.strip()
        raised.lines = [*raised.lines, text] if goes_on else [*raised.lines, previous, text]


class LogReader:
    def __init__(self, notes: Notes, node: str | None) -> None:
        self._notes = notes
        self._node = node
        self._logs: dict[str | None, Log] = {}
        self._voices: dict[tuple[str | None, str | None], _Voice] = {}
        self._full_line_by: _Voice | None = None

    def read(self, raw: str) -> None:
        line = lines.split_prefix(raw)
        voice = self._wrapped_from(line) or self._voice_of(line)
        self._full_line_by = voice if len(raw) >= _FULL_LINE else None
        text = line.text
        if voice.margin and _DIGIT.sub("0", text[: len(voice.margin)]) == voice.margin:
            text = lines.split_prefix(text[len(voice.margin) :]).text
        if not text:
            return
        self._notes.lines_read += 1
        telling = has_keyword(voice.squashed[-40:] + text)
        host = lines.host_named(text) if telling else None
        if telling:
            self._notes.note_facts(text)
        if host and len(voice.log.hosts) < 2:
            voice.log.hosts.add(host)
        if self._is_traceback(voice, text):
            voice.open_clues, voice.squashed = [], ""
            return
        voice.since_raised += 1
        voice.since_error = 0 if lines.is_error_line(text) else voice.since_error + 1
        if lines.is_exception(text, after_frames=voice.frame_indent is not None):
            self._note_exception(voice, text)
        elif voice.since_error:
            self._note_activity(voice, text)
        elif not (lines.RUN_ENDED.search(text) or lines.LAUNCHER_LINE.search(text)):
            error = Event(voice.log, voice.rank, host, self._notes.lines_read, [text], certain=True)
            self._notes.errors.add((voice.log, _DIGIT.sub("", text[:200])), error)
        _note_detail(voice, text)
        if lines.RUN_ENDED.search(text):
            self._note_failure(voice.log)
        self._note_clues(voice, text, host, search=telling or voice.since_error <= _WRAPPED_LINES)
        voice.recent.append(text)

    def _wrapped_from(self, line: Line) -> _Voice | None:
        """The rest of a wrapped error message has no prefix, but belongs to the rank that began it."""
        voice = self._full_line_by
        if voice is None or line.rank or line.node or voice.since_error > _WRAPPED_LINES:
            return None
        return None if lines.is_error_line(line.text) or lines.RUN_ENDED.search(line.text) else voice

    def _voice_of(self, line: Line) -> _Voice:
        key = (line.node, line.rank)
        if key not in self._voices and len(self._voices) >= _MAX_VOICES:
            key = (None, None)
        if key not in self._voices:
            node = self._node or key[0]
            if node not in self._logs:
                self._logs[node] = Log(node)
                self._notes.logs.append(self._logs[node])
            self._voices[key] = _Voice(self._logs[node], key[1])
            self._logs[node].ranks.update(filter(None, [key[1]]))
        return self._voices[key]

    def _is_traceback(self, voice: _Voice, text: str) -> bool:
        """Collects a traceback. Its source lines quote messages that may never have been raised."""
        body = text.lstrip()
        indent = len(text) - len(body)
        if link := _CHAINED.search(text):
            voice.link = text if link[0] != "Original Traceback" else link[0]
        elif _IGNORED.match(body):
            voice.ignoring = True
        elif lines.TRACEBACK in text:
            before = text[: text.index(lines.TRACEBACK)]
            self._note_activity(voice, before)
            voice.margin = _DIGIT.sub("0", before) if before.strip() else voice.margin
            voice.traceback.clear()
            voice.traceback.append(f"{lines.TRACEBACK}:")
        elif lines.FRAME.match(text):
            voice.frame_indent = indent
            voice.traceback.append(text)
        elif (body.startswith(("│", "╰")) and voice.traceback) or _is_source(voice, indent, body):
            voice.traceback.append(text)
        else:
            return False
        return True

    def _note_exception(self, voice: _Voice, text: str) -> None:
        traceback = [*voice.traceback, text]
        message, link, ignoring = text.strip(), voice.link, voice.ignoring
        voice.frames = squash("".join(traceback))[-4000:]
        voice.traceback.clear()
        voice.frame_indent, voice.link, voice.ignoring = None, "", False
        voice.since_raised = voice.since_error = 0
        if ignoring or _LAUNCHER_REPORT.search(message):
            voice.raised = None
        elif link and voice.raised:
            voice.raised.lines = [*voice.raised.lines[-_TRACEBACK_LINES:], link, *traceback]
            if "During handling" not in link and not voice.raised.clues:
                voice.raised.message = message
            elif not voice.raised.clues:
                # A clean-up that fails in its turn does not explain the exception that started it.
                voice.raised = None
        else:
            raised = Raised(voice.log, voice.rank, None, self._notes.lines_read, traceback, message=message)
            raised.certain = True
            key = (voice.log, _LONG_NUMBER.sub("", message[:200]))
            voice.raised = self._notes.raised.add(key, raised)

    def _note_activity(self, voice: _Voice, text: str) -> None:
        log = voice.log
        if lines.CONNECTED.search(text):
            log.advances += 1
        elif "NCCL" in text or "[c10d]" in text:
            return
        elif lines.PREPARING.search(text) and "loss" not in text:
            log.doing = "preparing"
        elif lines.PROGRESS.search(text):
            log.steps += 1
            log.advances += 1
            log.doing = "finished" if lines.FINISHED.search(text) else "training"
            voice.since_raised = voice.since_error = _WRAPPED_LINES + 1
        elif voice.since_error > _WRAPPED_LINES and lines.FINISHED.search(text):
            log.advances += 1
            log.doing = "finished"

    def _note_failure(self, log: Log) -> None:
        self._notes.run_failed = True
        if log.steps not in log.ended_at:
            log.ended_at = [*log.ended_at[-15:], log.steps]

    def _note_clues(self, voice: _Voice, text: str, host: str | None, search: bool) -> None:
        squashed = squash(text)
        for clue, _ in voice.open_clues:
            clue.text += squashed[:1000]
        voice.open_clues = [(clue, left - 1) for clue, left in voice.open_clues if left > 1]
        before = voice.squashed
        voice.squashed = (before + squashed)[-_LOOK_BACK:]
        if not search:
            return
        found = dict(phrasebook().find(before + squashed, new_from=len(before)))
        if _SHELL_KILLED.search(text):
            found["sigkill"] = len(before)
        for name, start in found.items():
            wrapped = start < len(before)
            clue = Clue(voice.log, voice.rank, host, self._notes.lines_read, [text], name=name)
            clue.text = before[start:] + squashed
            if wrapped and voice.recent:
                clue.lines.insert(0, voice.recent[-1])
            if name in ("exit", "abort") and "failed (" in text:
                # With no exception to show, the last words before the exit are the best evidence.
                clue.lines = [*voice.recent, text]
            self._keep(voice, clue)

    def _keep(self, voice: _Voice, clue: Clue) -> None:
        raised = voice.raised if voice.since_raised <= _WRAPPED_LINES else None
        is_warning = bool(re.search(r"\[W\d* |^W\d{4} |WARNING|Warning:|[Rr]etrying|willRetry=1", clue.lines[-1]))
        if voice.since_raised and (is_warning or "NVRM" in clue.lines[-1]):
            raised = None
        clue.certain = bool(raised) or (voice.since_error == 0 and not is_warning)
        clue.certain |= "NVRM" in clue.lines[-1]
        clue.certain &= ": command not found" not in clue.lines[-1]
        clue.uncaught = bool(lines.RUN_ENDED.search(clue.lines[-1]))
        clue.frames = voice.frames if raised else ""
        key = (voice.log, clue.host, _LONG_NUMBER.sub("", clue.text[-300:]))
        kept = self._notes.clues.setdefault(clue.name, Kept()).add(key, clue)
        if kept is clue:
            voice.open_clues.append((clue, _WRAPPED_LINES))
        if raised and not clue.uncaught and kept not in raised.clues and len(raised.clues) < 16:
            raised.clues.append(kept)
