"""The command that gives the user a shell on a node, in the project's folder and with its Python."""

import posixpath
import shlex

from ..config import Config
from ..config.target import ssh_argv
from ..errors import UsageError

# The node's login shell may be any, so it is only asked to start sh.
_ENTER = (
    'cd "$1" 2>/dev/null; export RANKDECK_BIN="${2:+$2:}"; PATH="$RANKDECK_BIN$PATH"; '
    'case $SHELL in */bash) exec "$SHELL" -lc "$3";; esac; exec "${SHELL:-sh}" -l'
)
# Debian's /etc/profile replaces PATH, and conda's lines in .bashrc put its own Python first. So bash sets it last.
_BASH = """exec "$SHELL" --rcfile <(echo '[ -r ~/.bashrc ] && . ~/.bashrc; PATH=$RANKDECK_BIN$PATH')"""


def shell_argv(config: Config, name: str, python: str | None = None) -> list[str]:
    """With `python`, the path of the node's training Python, that one's folder comes first on PATH."""
    node, folder = config.nodes[name], config.workdir(name)
    # A login starts in the home folder.
    folder = "." if folder == "~" else folder.removeprefix("~/")
    enter = ["sh", "-c", _ENTER, "sh", folder, posixpath.dirname(python or ""), _BASH]
    if node.local:
        return enter
    try:
        program, *arguments = ssh_argv(node.target, node.identity_file)
    except ValueError as error:
        raise UsageError(f"The host of {name} is not valid: {error}.") from None
    return [program, "-t", *arguments, shlex.join(enter)]
