"""`rankdeck init`."""

from pathlib import Path
from typing import Annotated

import typer

from . import common, enrolling

EXAMPLE = "rankdeck init local dev@laptop.lan attic"


def init(
    hosts: Annotated[
        list[str],
        typer.Argument(metavar="HOST...", help="[user@]host[:port], an ssh alias, or `local` for this machine."),
    ],
    config: Annotated[
        Path | None, typer.Option("--config", "-c", metavar="FILE", help="The file to write; else ./cluster.toml.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The project's name; else the folder's.")
    ] = None,
    command: Annotated[
        str | None,
        typer.Option(
            "--command", metavar="TEXT", help="The job's script and arguments; else the one here, or the trainer."
        ),
    ] = None,
    python: enrolling.PythonOption = None,
    identity_file: enrolling.IdentityOption = None,
    accept_new_host_keys: enrolling.AcceptOption = False,
    password_stdin: enrolling.PasswordStdinOption = False,
    password_env: enrolling.PasswordEnvOption = None,
    install_key: enrolling.InstallKeyOption = None,
    no_doctor: enrolling.NoDoctorOption = False,
) -> None:
    """Connect to machines and write a cluster.toml with a first job."""
    from ...runner.config import FILE_NAME
    from ...runner.enrol.enrol import NewNode

    common.require_writable()
    answers = enrolling.answers(accept_new_host_keys, password_stdin, password_env)
    request = NewNode(
        hosts,
        enrolling.consent(install_key),
        settings=enrolling.node_settings(python, identity_file),
        project=name,
        command=command,
        choose_script=enrolling.choose_script,
        must_be_new=True,
    )
    enrolling.run(config or common.invocation.config or Path(FILE_NAME), request, answers, not no_doctor)
