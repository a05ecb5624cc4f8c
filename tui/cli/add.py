"""`rankdeck add`."""

from typing import Annotated

import typer

from . import common, enrolling

EXAMPLE = "rankdeck add dev@attic.lan:2222 --name attic"


def add(
    host: Annotated[
        str, typer.Argument(metavar="HOST", help="[user@]host[:port], an ssh alias, or `local` for this machine.")
    ],
    config: common.ConfigOption = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The node's name; else the machine's.")
    ] = None,
    python: enrolling.PythonOption = None,
    identity_file: enrolling.IdentityOption = None,
    accept_new_host_keys: enrolling.AcceptOption = False,
    password_stdin: enrolling.PasswordStdinOption = False,
    password_env: enrolling.PasswordEnvOption = None,
    install_key: enrolling.InstallKeyOption = None,
    no_doctor: enrolling.NoDoctorOption = False,
) -> None:
    """Connect to one more machine and append it to cluster.toml."""
    from ...runner.enrol.enrol import NewNode

    common.require_writable()
    path = common.load(config).path
    assert path
    answers = enrolling.answers(accept_new_host_keys, password_stdin, password_env)
    request = NewNode([host], enrolling.consent(install_key), name, enrolling.node_settings(python, identity_file))
    enrolling.run(path, request, answers, not no_doctor)
