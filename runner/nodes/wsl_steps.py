"""The steps that make a WSL2 machine a node. Messages print them, and a test holds the guide to them."""

from collections.abc import Sequence

from ..agent.machine.windows import WSL_CREATOR

SSHD_COMMANDS = (
    "sudo apt update && sudo apt install openssh-server",
    "echo 'Port 2222' | sudo tee /etc/ssh/sshd_config.d/port.conf",
    # Ubuntu 22.10 and later listen through this socket, on port 22 whatever sshd's own settings say.
    "sudo systemctl disable --now ssh.socket",
    "sudo systemctl enable ssh && sudo systemctl restart ssh",
)


def hyperv_rule(peers: Sequence[str]) -> str:
    """The PowerShell command that lets `peers` into WSL2.

    It names no ports, as mirrored WSL2 takes another range at each start, and no -Name, so that it can be run again.
    """
    addresses = ",".join(f"'{peer}'" for peer in peers)
    return (
        "New-NetFirewallHyperVRule -DisplayName rankdeck -Direction Inbound -Action Allow -Protocol TCP "
        f"-VMCreatorId '{WSL_CREATOR}' -RemoteAddresses {addresses}"
    )


def port_proxy(peer: str) -> tuple[str, str]:
    """The PowerShell commands that let `peer` reach the sshd of a WSL2 in its default mode, behind NAT."""
    return (
        "netsh interface portproxy add v4tov4 listenport=2222 connectport=2222 "
        "connectaddress=$((wsl hostname -I).Split()[0])",
        "New-NetFirewallRule -DisplayName 'WSL ssh' -Direction Inbound -Protocol TCP -LocalPort 2222 "
        f"-RemoteAddress {peer}",
    )


def reach_wsl() -> str:
    """What to do where Windows' own sshd answered in place of WSL2's."""
    steps = [
        "1. Run sshd inside WSL2, on a port of its own. In the WSL2 terminal:",
        *(f"   {command}" for command in SSHD_COMMANDS),
        "2. Pass that port on. In PowerShell as administrator, with this machine's address:",
        *(f"   {command}" for command in port_proxy("ADDRESS")),
        "   In mirrored mode, run this instead:",
        f"   {hyperv_rule(['ADDRESS'])}",
        '3. Write host = "LINUX_USER@WINDOWS_ADDRESS:2222" in cluster.toml, and tunnel = "auto" at its top.',
    ]
    return "\n".join(steps)
