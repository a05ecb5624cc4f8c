"""The command that gives the user a shell on a node, in the project's folder."""

import shlex

from ..config import Config
from ..config.target import ssh_argv
from ..errors import UsageError

# The node's login shell may be any, so it is only asked to start sh.
_ENTER = 'cd "$1" 2>/dev/null; exec "${SHELL:-sh}" -l'


def shell_argv(config: Config, name: str) -> list[str]:
    node, folder = config.nodes[name], config.workdir(name)
    # A login starts in the home folder.
    enter = ["sh", "-c", _ENTER, "sh", "." if folder == "~" else folder.removeprefix("~/")]
    if node.local:
        return enter
    try:
        program, *arguments = ssh_argv(node.target, node.identity_file)
    except ValueError as error:
        raise UsageError(f"The host of {name} is not valid: {error}.") from None
    return [program, "-t", *arguments, shlex.join(enter)]
