"""Follows pasted commands as a shell would, to learn where and with what each torchrun line is started."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...config.model import is_secret
from ...errors import UsageError
from . import shell
from .model import Imported
from .shell import UNKNOWN, ShellCommand, Word
from .variables import PLACEHOLDERS

_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=")
_PYTHON = re.compile(r"(.*/)?python[\d.]*")
_MODULES = ("torch.distributed.run", "torch.distributed.launch")
_WRAPPERS = ("nohup", "time", "exec", "env", "sudo", "setsid", "stdbuf", "nice", "timeout", "uv", "poetry", "pixi")
_CONDA = ("conda", "mamba", "micromamba")
_KEYWORDS = ("do", "then", "else", "{", "!")
_HARMLESS = ("echo", "printf", "set", "sleep", "wait", "clear", "ls", "pwd", "done", "fi", "}")
_SSH_OPTIONS_WITH_VALUE = "bBcDeEFiIJlLmoOpQRSwW"
_MAX_DEPTH = 4
_MAX_VALUE = 1 << 16


@dataclass
class Context:
    """One shell, on `host` where that is known. `settings` are node keys."""

    host: str | None = None
    settings: dict[str, str] = field(default_factory=dict)
    variables: dict[str, Sequence[str]] = field(default_factory=dict)
    exported: list[str] = field(default_factory=list)

    def copy(self) -> "Context":
        return Context(self.host, dict(self.settings), dict(self.variables), list(self.exported))

    def known(self) -> dict[str, Sequence[str]]:
        """A secret is never filled in anywhere."""
        usable = {name: value for name, value in self.variables.items() if not is_secret(name, " ".join(value))}
        return {"HOME": ["~"], "PWD": ["."], **usable}


@dataclass(frozen=True)
class Launch:
    """`arguments` follow torchrun. `templates` are the same with rankdeck's placeholders for their variables."""

    place: str
    context: Context
    arguments: list[str]
    templates: list[str]
    is_old_launcher: bool

    @property
    def env(self) -> dict[str, str]:
        variables = self.context.variables
        return {name: " ".join(variables.get(name, [UNKNOWN])) for name in self.context.exported}


class ShellSession:
    def __init__(self, source: str, imported: Imported) -> None:
        self.launches: list[Launch] = []
        self._source, self._imported = source, imported
        self._shells = [Context()]
        self._logins: dict[str, Context] = {}
        self._line = 0

    def read(self, text: str, depth: int = 0) -> None:
        if depth > _MAX_DEPTH:
            raise UsageError(f"{self._place}: the commands are nested too deeply.", "Paste the torchrun line alone.")
        for command in shell.commands(text, self._source):
            self._line = self._line if depth else command.line
            if command.login:
                self._at_prompt(command.login, command.folder)
            self._follow(command, depth)

    @property
    def _place(self) -> str:
        return f"{self._source}, line {self._line}"

    def _at_prompt(self, login: str, folder: str | None) -> None:
        """Each prompt has a shell of its own. After `ssh`, the prompt is that of the host just dialled."""
        if login not in self._logins:
            current = self._shells[-1]
            is_dialled = len(self._shells) > 1 and not any(current is other for other in self._logins.values())
            self._logins[login] = current if is_dialled else dataclasses.replace(self._shells[0].copy(), host=login)
        self._shells[1:] = [self._logins[login]]
        if folder and folder != "~":
            self._shells[-1].settings["workdir"] = folder

    def _assign(self, context: Context, word: Word, export: bool) -> None:
        name, _, value = "".join(shell.expand(word, context.known(), split=False)).partition("=")
        if len(value) > _MAX_VALUE:
            raise UsageError(f"{self._place}: {name} is too long.", "Paste the torchrun line alone.")
        if "=" in shell.spelling(word):
            context.variables[name] = [value]
        if export and _ASSIGNMENT.fullmatch(f"{name}=") and name not in context.exported:
            context.exported.append(name)

    def _follow(self, command: ShellCommand, depth: int) -> None:
        context, words = self._shells[-1], command.words
        while words and shell.spelling(words[0]) in _KEYWORDS:
            words = words[1:]
        if command.array:
            values = [text for word in words[1:] for text in shell.expand(word, context.known())]
            context.variables[shell.spelling(words[0]).removesuffix("=")] = values[:_MAX_VALUE]
            return
        is_export = bool(words) and shell.spelling(words[0]) == "export"
        if is_export or all(_ASSIGNMENT.match(shell.spelling(word)) for word in words):
            for word in words[is_export:]:
                self._assign(context, word, is_export)
            return
        known, own = context.known(), context.copy()
        while _ASSIGNMENT.match(shell.spelling(words[0])):
            self._assign(own, words[0], export=True)
            words = words[1:]
        argv = [text for word in words for text in shell.expand(word, known)]
        marked = known | {name: [f"{{{{{name.lower()}}}}}"] for name in PLACEHOLDERS}
        templates = [text for word in words for text in shell.expand(word, marked)]
        if argv and not self._launch(own, argv, templates if len(templates) == len(argv) else argv):
            self._other(argv, depth)
        elif command.redirected:
            self._imported.drop("the redirection", "rankdeck keeps the output, and `rankdeck logs` shows it")

    def _launch(self, context: Context, argv: list[str], templates: list[str]) -> bool:
        is_wrapped = argv[0] in _WRAPPERS or (argv[0] in _CONDA and argv[1:2] == ["run"])
        for index, word in enumerate(argv if is_wrapped else argv[:1]):
            if _ASSIGNMENT.match(word):
                self._assign(context, [shell.Part(word)], export=True)
                continue
            module = re.match(r"(?:-[uBEIOsS]+ )*-u?m ?(\S+)", " ".join(argv[index + 1 :]))
            if word.rpartition("/")[2] == "torchrun":
                start, python, is_old = index + 1, word.removesuffix("torchrun") + "python", False
            elif module and module[1] in _MODULES and (_PYTHON.fullmatch(word) or UNKNOWN in word):
                start, python, is_old = index + 2 + module[0].count(" "), word, module[1] == _MODULES[1]
            else:
                continue
            if "/" in python and UNKNOWN not in python:
                context.settings["python"] = python
            if is_wrapped and argv[0] != "env":
                self._imported.drop(argv[0], "rankdeck starts torchrun itself, and a run outlives your terminal")
            self.launches.append(Launch(self._place, context, argv[start:], templates[start:], is_old))
            return True
        return False

    def _other(self, argv: list[str], depth: int) -> None:
        context, program = self._shells[-1], argv[0].rpartition("/")[2]
        path = argv[1] if len(argv) > 1 and UNKNOWN not in argv[1] else None
        if program == "nohup" and len(argv) > 1:
            self._other(argv[1:], depth)
        elif program == "ssh":
            self._ssh(argv[1:], depth)
        elif program in ("exit", "logout", "EOF"):
            del self._shells[1:]
        elif program in ("bash", "sh", "zsh") and len(argv) > 2 and re.fullmatch(r"-\w*c", argv[1]):
            self.read(shell.shown(argv[2]), depth + 1)
        elif program == "unset":
            context.exported = [name for name in context.exported if name not in argv]
            context.variables = {name: value for name, value in context.variables.items() if name not in argv}
        elif program == "cd" and path and path.rstrip("/") not in ("~", ".", "-"):
            before = context.settings.get("workdir") if not path.startswith(("/", "~")) else None
            is_same = not before or before.rstrip("/").endswith(f"/{path}") or before == path
            context.settings["workdir"] = (before or path) if is_same else f"{before}/{path}"
        elif program in ("source", ".") and path and path.endswith("/bin/activate"):
            context.settings["python"] = path.removesuffix("activate") + "python"
        elif program in (*_CONDA, "source") and path == "activate":
            self._imported.drop(
                f"`{shell.shown(' '.join(argv[:3]))}`",
                "rankdeck finds the environment that has torch, as `rankdeck status` shows; `python` names another",
            )
        elif program not in _HARMLESS:
            name = shell.shown(program)[:40]
            self._imported.drop(f"`{name}` on line {self._line}", "only torchrun and its settings are imported")

    def _ssh(self, arguments: list[str], depth: int) -> None:
        options: dict[str, str] = {}
        host = None
        while arguments and (host is None or arguments[0].startswith("-")):
            word, *arguments = arguments
            if not word.startswith("-"):
                host = word
            elif valued := re.fullmatch(rf"-\w*?([{_SSH_OPTIONS_WITH_VALUE}])(.*)", word):
                options[valued[1]] = valued[2] or (arguments.pop(0) if arguments else "")
        if host and "l" in options:
            host = f"{options.pop('l')}@{host}"
        if host and "p" in options:
            host = f"{host}:{options.pop('p')}"
        remote = Context(host if host and UNKNOWN not in host else None)
        if (key := options.pop("i", None)) and UNKNOWN not in key:
            remote.settings["identity_file"] = key
        for letter in options:
            self._imported.drop(f"ssh's -{letter}", "put it in ~/.ssh/config, which rankdeck reads")
        if not arguments:
            self._shells[1:] = [remote]
            return
        self._shells.append(remote)
        around = self._shells[:-1]
        self.read(shell.shown(" ".join(arguments)), depth + 1)
        self._shells = around
