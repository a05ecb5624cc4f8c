"""What a WSL2 node can learn about the Windows around it. Whatever cannot be asked stays None."""

import base64
import contextlib
import os
import re
import shutil
import subprocess
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from ..base import codec
from ..base.encoding import decode, encoding_of
from . import system_files

WSL_CREATOR = "{40E0AC32-46A5-438A-A0B2-2B479E8F2E90}"
FIRST_MIRRORED_BUILD = 22621
POWERSHELL_TIMEOUT = 15.0
_FRESH_FOR = 20.0
_POWERSHELL = "Windows/System32/WindowsPowerShell/v1.0/powershell.exe"
_MARKER = "rankdeck-windows:"
# Every query may fail by itself: Windows 10 has no Hyper-V firewall, and Windows Server no Security Center.
_QUERY = rf"""
$ErrorActionPreference = 'SilentlyContinue'; $ProgressPreference = 'SilentlyContinue'
[Console]::OutputEncoding = [Text.Encoding]::UTF8
$wsl = '{WSL_CREATOR}'; $answer = @{{}}
$answer.build = [Environment]::OSVersion.Version.Build
$answer.profile = $env:USERPROFILE
$answer.memory_total = (Get-CimInstance Win32_ComputerSystem).TotalPhysicalMemory
try {{
  $setting = Get-NetFirewallHyperVVMSetting -PolicyStore ActiveStore -Name $wsl -ErrorAction Stop
  $answer.hyperv_enabled = "$($setting.Enabled)" -ne 'False'
  $answer.hyperv_inbound = "$($setting.DefaultInboundAction)"
  $answer.hyperv_rules = @(Get-NetFirewallHyperVRule -VMCreatorId $wsl |
    Where-Object {{ "$($_.Direction)" -eq 'Inbound' -and "$($_.Enabled)" -eq 'True' }} | ForEach-Object {{ @{{
      name = "$($_.DisplayName)"; action = "$($_.Action)"; protocol = "$($_.Protocol)"
      local_ports = "$($_.LocalPorts)"; remote_addresses = "$($_.RemoteAddresses)" }} }})
}} catch {{}}
$answer.firewall_products = @(Get-CimInstance -Namespace root/SecurityCenter2 -ClassName FirewallProduct |
  Where-Object {{ $_.productState -band 0x1000 }} | ForEach-Object {{ "$($_.displayName)" }})
$lxss = 'HKCU:\Software\Microsoft\Windows\CurrentVersion\Lxss'
$base = (Get-ItemProperty "$lxss\$((Get-ItemProperty $lxss).DefaultDistribution)").BasePath
$answer.drive = if ($base -match '[A-Za-z]:') {{ $Matches[0] }} else {{ $env:SystemDrive }}
$answer.drive_free = (New-Object IO.DriveInfo $answer.drive).AvailableFreeSpace
$indexes = [regex]::Matches("$(powercfg /query SCHEME_CURRENT SUB_SLEEP STANDBYIDLE)", '0x[0-9a-f]{{8}}')
if ($indexes.Count -ge 2) {{ $answer.sleep_after = [Convert]::ToInt64($indexes[$indexes.Count - 2].Value, 16) }}
'{_MARKER}' + (ConvertTo-Json $answer -Compress -Depth 4)
"""


@dataclass(frozen=True)
class HyperVRule:
    """An enabled inbound rule, in PowerShell's words. Lists are joined with spaces."""

    name: str = ""
    action: str = ""
    protocol: str = ""
    local_ports: str = ""
    remote_addresses: str = ""


@dataclass(frozen=True)
class WslConfig:
    """`settings` has lower-case keys such as `wsl2.networkingmode`.

    `misnamed` is a file that was meant to be .wslconfig and that WSL never reads; its settings are the ones given.
    """

    settings: dict[str, str] = field(default_factory=dict)
    encoding: str = "utf-8"
    misnamed: str | None = None


@dataclass(frozen=True)
class WindowsFacts:
    """`networking_mode` is the one in force: nat, mirrored, bridged, consomme, virtioproxy, none or wsl1.

    `hyperv_inbound` is Allow or Block. `firewall_products` are the active third-party ones. `drive` holds WSL's
    virtual disk. `sleep_after` is idle seconds on mains power, 0 for never. `error` says why Windows was not asked.
    """

    networking_mode: str | None = None
    build: int | None = None
    profile: str | None = None
    wslconfig: WslConfig | None = None
    hyperv_enabled: bool | None = None
    hyperv_inbound: str | None = None
    hyperv_rules: tuple[HyperVRule, ...] = ()
    firewall_products: tuple[str, ...] = ()
    memory_total: int | None = None
    drive: str | None = None
    drive_free: int | None = None
    sleep_after: int | None = None
    error: str | None = None


_asking = threading.Lock()
_answers: list[tuple[float, WindowsFacts]] = []


def windows_facts() -> WindowsFacts:
    """Ask Windows about itself. Starting PowerShell takes seconds, so a recent answer is used again."""
    with _asking:
        if not _answers or time.monotonic() - _answers[0][0] > _FRESH_FOR:
            facts = _gather()
            _answers[:] = [(time.monotonic(), facts)]
        return _answers[0][1]


def networking_mode() -> str | None:
    """The mode that wslinfo reports, which is quick to ask. None before WSL 2.0.4, which has no wslinfo."""
    program = shutil.which("wslinfo") or "/usr/bin/wslinfo"
    return (system_files.output(program, "--networking-mode", timeout=5) or "").lower() or None


def _gather() -> WindowsFacts:
    drives = _drives()
    facts = replace(_ask_powershell(drives), networking_mode=networking_mode())
    profile = _profile_folder(facts.profile, drives)
    return replace(facts, wslconfig=read_wslconfig(profile) if profile else None)


def _drives() -> dict[str, Path]:
    """Where each Windows drive is mounted, by its letter. wsl.conf can move them from /mnt."""
    drives = {"c": Path("/mnt/c")}
    for mount in psutil.disk_partitions(all=True):
        if re.fullmatch(r"[A-Za-z]:\\?", mount.device):
            drives[mount.device[0].lower()] = Path(mount.mountpoint)
    return drives


def _ask_powershell(drives: dict[str, Path]) -> WindowsFacts:
    # SSH logins have none of Windows' folders on PATH.
    installed = (str(path) for drive in drives.values() if os.path.exists(path := drive / _POWERSHELL))
    if not (program := shutil.which("powershell.exe") or next(installed, None)):
        return WindowsFacts(error="powershell.exe was not found on any mounted drive")
    script = base64.b64encode(_QUERY.encode("utf-16-le")).decode()
    try:
        answer = subprocess.run(
            [program, "-NoProfile", "-NonInteractive", "-EncodedCommand", script],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=POWERSHELL_TIMEOUT,
            env=_with_interop(),
        )
    except subprocess.TimeoutExpired:
        return WindowsFacts(error=f"PowerShell did not answer within {POWERSHELL_TIMEOUT:.0f} s")
    except OSError as error:
        return WindowsFacts(error=f"Windows programs do not start here: {error.strerror}")
    return parse_answer(answer.stdout + b"\n" + answer.stderr)


def _with_interop() -> dict[str, str]:
    """Our environment plus the socket through which Windows programs start, which an SSH login is not told of."""
    sockets = [str(path) for path in sorted(Path("/run/WSL").glob("*_interop"))]
    return {**({"WSL_INTEROP": sockets[0]} if sockets else {}), **os.environ}


def parse_answer(output: bytes) -> WindowsFacts:
    text = output.decode(errors="replace")
    if answers := codec.reports(WindowsFacts, text.encode(), _MARKER):
        return answers[0]
    return WindowsFacts(error=f"PowerShell answered: {' '.join(text.split())[:200] or 'nothing'}")


def _profile_folder(profile: str | None, drives: dict[str, Path]) -> Path | None:
    """The Windows user's folder; without PowerShell, the only one that has a .wslconfig."""
    if profile and profile[0].lower() in drives:
        return drives[profile[0].lower()].joinpath(*profile.split("\\")[1:])
    with contextlib.suppress(OSError):
        users = [user for user in (drives["c"] / "Users").iterdir() if os.path.exists(user / ".wslconfig")]
        return users[0] if len(users) == 1 else None
    return None


def read_wslconfig(profile: Path) -> WslConfig | None:
    """Read the .wslconfig in `profile`. Empty where there is none, and None where it cannot be read."""
    for name in (".wslconfig", ".wslconfig.txt", "wslconfig", "wslconfig.txt"):
        try:
            with (profile / name).open("rb") as file:
                config = parse_wslconfig(file.read(1 << 20))
        except FileNotFoundError:
            continue
        except OSError:
            return None
        return config if name == ".wslconfig" else replace(config, misnamed=name)
    return WslConfig() if os.path.isdir(profile) else None


def parse_wslconfig(data: bytes) -> WslConfig:
    """Parse .wslconfig as WSL does: case does not matter, a bad line is skipped, and the first value counts."""
    section, settings = "", dict[str, str]()
    for line in decode(data, "replace").splitlines():
        line = line.partition("#")[0].strip()
        if heading := re.match(r"\[\s*(\w+)\s*\]", line):
            section = heading[1]
        elif setting := re.match(r"(\w+)\s*=(.*)", line):
            settings.setdefault(f"{section}.{setting[1]}".lower(), setting[2].strip().strip('"'))
    return WslConfig(settings, encoding_of(data))
