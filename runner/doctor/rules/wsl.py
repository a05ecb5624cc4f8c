"""WSL2, and the Windows around it."""

from collections.abc import Iterator

from ...agent.machine.windows import FIRST_MIRRORED_BUILD, WindowsFacts
from ...agent.model.tunnel_plan import INTERFACE
from ...findings import Finding
from ...text import duration, size
from . import skipped
from .case import Case, Subject

GIB = 1 << 30
_RESTART = "Then run `wsl --shutdown` in Windows."
_MODE_EFFECTS = {
    "bridged": "works, but is deprecated",
    "none": "leaves it without a network",
    **dict.fromkeys(("consomme", "virtioproxy"), "gives other machines no direct way to its ranks"),
}


def _windows(case: Case) -> Iterator[tuple[Subject, WindowsFacts]]:
    return ((node, node.windows) for node in case.nodes if node.windows)


def _edit(windows: WindowsFacts, section: str, line: str) -> str:
    return f"In {windows.profile or '%UserProfile%'}\\.wslconfig:\n[{section}]\n{line}\n{_RESTART}"


def _settings(windows: WindowsFacts) -> dict[str, str]:
    """The settings that WSL reads: none, where the file has the wrong name."""
    return windows.wslconfig.settings if windows.wslconfig and not windows.wslconfig.misnamed else {}


def unanswered(case: Case) -> Iterator[Finding]:
    for node, windows in _windows(case):
        if windows.error:
            summary = "Windows' build, firewall, RAM, drive and sleep settings were not checked"
            fix = "Check that /etc/wsl.conf leaves [interop] and [automount] enabled."
            yield skipped(node.name, summary, windows.error, fix)
        if not windows.networking_mode:
            fix = "wsl --update    # in Windows"
            yield skipped(node.name, "WSL's networking mode was not checked", "wslinfo gave no answer.", fix)
        if not windows.wslconfig:
            summary = "idle shutdown was not checked"
            yield skipped(node.name, summary, "The Windows user's .wslconfig could not be looked for.")


def networking(case: Case) -> Iterator[Finding]:
    """Warn of NAT. It is no error, as only the probes can say whether peers get through, as over a VPN."""
    for node, windows in _windows(case):
        if windows.networking_mode != "nat":
            continue
        config = windows.wslconfig
        written = config.settings if config else {}
        asked = {key: value for key, value in written.items() if key.endswith(".networkingmode")}
        old = windows.build is not None and windows.build < FIRST_MIRRORED_BUILD
        upgrade = f"Windows build {windows.build} has no mirrored mode, which came with Windows 11 22H2."
        mirror = _edit(windows, "wsl2", "networkingMode=mirrored")
        if old:
            mirror = "Update Windows, or join all nodes to a VPN such as Tailscale, installed inside WSL."
        if config and "mirrored" in map(str.lower, asked.values()):
            if old:
                reason = upgrade
            elif config.misnamed:
                reason = f"The file is called {config.misnamed}, so WSL does not read it."
            elif not {"wsl2.networkingmode", "experimental.networkingmode"} & asked.keys():
                reason = "The setting is not under [wsl2]."
            elif config.encoding != "utf-8":
                reason = "The file is UTF-16, which some releases of WSL cannot read. Save it as UTF-8."
            else:
                reason = "WSL has not been restarted since, or could not set the mode up."
            summary = ".wslconfig asks for mirrored networking, but WSL runs behind NAT"
            yield node.finding("wsl-mirrored-not-applied", "warning", summary, reason, mirror)
        elif case.spans_machines and not node.spec.interface.startswith((INTERFACE, "tailscale", "wg", "zt", "tun")):
            summary = "WSL2 runs behind NAT, where other machines cannot reach its ranks"
            evidence = f"`wslinfo --networking-mode` says nat. {upgrade if old else ''}".strip()
            yield node.finding("wsl-nat", "warning", summary, evidence, mirror)


def other_modes(case: Case) -> Iterator[Finding]:
    """Name a networking mode that is neither NAT nor mirrored."""
    for node, windows in _windows(case):
        mode = windows.networking_mode
        evidence = f"`wslinfo --networking-mode` says {mode}."
        if mode == "wsl1":
            summary = "it runs in WSL 1, which has no GPU and no Linux kernel"
            fix = "wsl --set-version DISTRIBUTION 2    # in Windows; `wsl --list` gives the name"
            yield node.finding("wsl-network-mode", "warning", summary, evidence, fix)
        elif mode not in (None, "nat", "mirrored") and case.spans_machines:
            effect = _MODE_EFFECTS.get(mode or "", "rankdeck does not know")
            summary = f"WSL2's networking mode is {mode}, which {effect}"
            fix = _edit(windows, "wsl2", "networkingMode=mirrored")
            yield node.finding("wsl-network-mode", "info" if mode == "bridged" else "warning", summary, evidence, fix)


def idle_shutdown(case: Case) -> Iterator[Finding]:
    for node, windows in _windows(case):
        timeout = _settings(windows).get("general.instanceidletimeout")
        if windows.wslconfig and not (timeout or "").startswith("-"):
            yield node.finding(
                "wsl-idle-shutdown",
                "warning",
                "Windows stops WSL, and any run in it, soon after its last window closes",
                f"instanceIdleTimeout is {f'{timeout} ms' if timeout else 'not set, which means 15 s'}.",
                _edit(windows, "general", "instanceIdleTimeout=-1"),
            )


def memory_cap(case: Case) -> Iterator[Finding]:
    for node, windows in _windows(case):
        inside, whole = node.state.sample and node.state.sample.memory_total, windows.memory_total
        if not inside or not whole or "wsl2.memory" in _settings(windows) or inside > 0.6 * whole:
            continue
        # Models pass through RAM on their way to the GPU.
        tight = inside < max(8 * GIB, sum(gpu.memory_total or 0 for gpu in node.gpus))
        yield node.finding(
            "wsl-memory-cap",
            "warning" if tight else "info",
            f"WSL may use only {size(inside)} of the machine's {size(whole)}",
            ".wslconfig sets no `memory`, so WSL gets half.",
            _edit(windows, "wsl2", f"memory={max(1, round(0.75 * whole / GIB))}GB"),
        )


def windows_drive(case: Case) -> Iterator[Finding]:
    for node, windows in _windows(case):
        if windows.drive_free is not None and windows.drive_free < 5 * GIB:
            yield node.finding(
                "disk-full-checkpoint",
                "warning",
                f"the Windows drive {windows.drive} has only {size(windows.drive_free)} free",
                "WSL's disk is a file on it, and cannot grow further whatever `df` says.",
                f"Free some space on {windows.drive} in Windows.",
            )


def windows_sleep(case: Case) -> Iterator[Finding]:
    for node, windows in _windows(case):
        if windows.sleep_after:
            yield node.finding(
                "machine-suspended",
                "warning",
                "Windows goes to sleep when idle, and training does not count as use",
                f"It does so after {duration(windows.sleep_after)} on mains power.",
                "powercfg /change standby-timeout-ac 0    # in Windows",
            )


RULES = (unanswered, networking, other_modes, idle_shutdown, memory_cap, windows_drive, windows_sleep)
