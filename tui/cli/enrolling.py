"""What `init` and `add` share: flags that answer their questions, and the doctor's verdict at the end."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...runner.errors import UsageError
from . import output

if TYPE_CHECKING:
    from ...runner.enrol.enrol import Consent, Enrolled, NewNode
    from ...runner.nodes.link import Prompter

AcceptOption = Annotated[
    bool, typer.Option("--accept-new-host-keys", help="Trust unknown host keys. A changed one is still refused.")
]
PasswordStdinOption = Annotated[
    bool, typer.Option("--password-stdin", help="Read the login password from the first line of stdin.")
]
PasswordEnvOption = Annotated[
    str | None, typer.Option("--password-env", metavar="NAME", help="Read the login password from this variable.")
]
InstallKeyOption = Annotated[
    bool | None,
    typer.Option(
        "--install-key/--no-install-key",
        show_default=False,
        help="After a password login, install your public key there, making one if you have none. Else it asks.",
    ),
]
PythonOption = Annotated[
    str | None, typer.Option("--python", metavar="PATH", help="Pin the training Python; else it is found.")
]
IdentityOption = Annotated[
    str | None, typer.Option("--identity-file", "-i", metavar="FILE", help="The private key to log in with.")
]
NoDoctorOption = Annotated[bool, typer.Option("--no-doctor", help="Leave out the checks at the end.")]


@dataclass(frozen=True)
class Answers:
    """A prompter that answers from the flags, and asks the terminal the rest."""

    accept_new: bool
    password: str | None = field(repr=False)
    terminal: "Prompter | None"

    async def secret(self, question: str) -> str | None:
        if self.password is not None and "Password for " in question:
            # Sending a rejected password again would only earn sshd's penalty.
            return self.password if question.startswith("Password for ") else None
        return await self.terminal.secret(question) if self.terminal else None

    async def trust(self, host: str, fingerprint: str) -> bool:
        if self.accept_new:
            output.note(f"Trusting the host key of {host}: {fingerprint}")
            return True
        if self.terminal:
            return await self.terminal.trust(host, fingerprint)
        output.note(f"There is no terminal to ask about the key of {host}; --accept-new-host-keys trusts it.")
        return False


def answers(accept_new: bool, password_stdin: bool, password_env: str | None) -> Answers:
    from .prompts import terminal_prompter

    password = None
    if password_stdin and password_env is not None:
        raise UsageError("--password-stdin and --password-env exclude each other.", "Leave one out.")
    if password_stdin:
        if sys.stdin.isatty():
            raise UsageError("--password-stdin would show what you type.", "Leave it out, and you are asked.")
        if not (password := sys.stdin.buffer.readline().decode(errors="replace").rstrip("\r\n")):
            raise UsageError("Standard input holds no password.", "Pipe it in as one line.")
    # The name is not repeated, in case the password itself was given by mistake.
    elif password_env is not None and not (password := os.environ.pop(password_env, None)):
        raise UsageError("The variable that --password-env names is not set.", "Export it, and give its name.")
    return Answers(accept_new, password, terminal_prompter())


def consent(install_key: bool | None) -> "Consent":
    from .prompts import ask, terminal_prompter

    async def agree(question: str) -> bool:
        return (await ask(f"{question} [y/N] ")).strip().lower() in ("y", "yes")

    return agree if install_key is None and terminal_prompter() else bool(install_key)


async def choose_script(scripts: Sequence[str]) -> str | None:
    """Ask on the terminal which script trains. None without a terminal, or for an empty answer."""
    from .prompts import ask, terminal_prompter

    numbered = {str(number): script for number, script in enumerate(scripts, 1)}
    listing = "".join(f"  {number}  {script}\n" for number, script in numbered.items())
    question = f"Several scripts look like training scripts:\n{listing}Which should the job run? (Enter for none) "
    while terminal_prompter() and (answer := (await ask(question)).strip()):
        if (script := numbered.get(answer, answer)) in scripts:
            return script
        question = f"Type a number from 1 to {len(scripts)}, or Enter for none: "
    return None


def node_settings(python: str | None, identity_file: str | None) -> dict[str, str]:
    settings = {} if python is None else {"python": python}
    if identity_file is not None:
        key = Path(os.path.abspath(os.path.expanduser(identity_file)))
        if not key.is_file():
            raise UsageError(f"The key {key} does not exist.", "Check the path after --identity-file.")
        in_home = key.is_relative_to(Path.home())
        settings["identity_file"] = f"~/{key.relative_to(Path.home())}" if in_home else str(key)
    return settings


def run(path: Path, request: "NewNode", prompter: Answers, doctor: bool) -> None:
    import asyncio

    from ...runner.enrol.enrol import enrol

    async def session() -> bool:
        async with enrol(path, request, prompter, output.report) as enrolled:
            healthy = await _verdict(enrolled) if doctor else True
            return healthy and not enrolled.unreachable

    raise typer.Exit(0 if asyncio.run(session()) else 1)


async def _verdict(enrolled: "Enrolled") -> bool:
    """Run the doctor, and say whether it found no error. What `setup` is about to install does not count."""
    from ...runner.doctor.examine import examine
    from ...runner.findings import has_error
    from .tunnel_offer import offer_tunnel

    unpinned = [node.name for node in enrolled.config.nodes.values() if not node.python]
    await enrolled.cluster.reload(enrolled.config)
    examination = await examine(enrolled.cluster, None, output.report)
    if await offer_tunnel(enrolled.cluster, examination.findings):
        examination = await examine(enrolled.cluster, None, output.report)
    for_setup = [
        finding
        for finding in examination.findings
        if finding.id in ("env-not-activated", "package-missing") and finding.node in unpinned
    ]
    faults = [found for found in examination.findings if found not in for_setup and found.severity != "info"]
    for line in examination.passed:
        output.data(f"ok {line}")
    output.findings(faults)
    if has_error(faults):
        output.data("The doctor found errors. Mend them, then check with: rankdeck doctor")
    if lacking := ", ".join(dict.fromkeys(str(finding.node) for finding in for_setup)):
        output.data(f"torch or other packages are missing on {lacking}. Next: rankdeck setup")
    elif not has_error(faults):
        output.data("The doctor found no error. Next: rankdeck run")
    return not has_error(faults)
