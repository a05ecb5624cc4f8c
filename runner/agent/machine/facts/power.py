"""What could put the machine to sleep, or end a job when its user logs out."""

import contextlib
import os
import pwd
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..system_files import lines, output

_CONFIG_FOLDERS = ("/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd")
_AS_LOGIN_SCREEN = ("env", "DCONF_PROFILE=gdm", "XDG_CONFIG_HOME=/nonexistent")
"""Makes gsettings read the login screen's settings, without this user's own on top."""


@dataclass(frozen=True)
class Power:
    """`logind` holds the settings that its files make, and is None where there is no sign of logind.

    `battery` is percent. `desktop_sleep` is the idle seconds after which GNOME suspends on mains power, and
    `login_screen_sleep` the same for its login screen. `in_user_manager` is whether this process was started under
    systemd's `user@.service`, as a desktop's terminal is.
    """

    battery: float | None = None
    on_battery: bool = False
    logind: dict[str, str] | None = None
    linger: bool = False
    system_user: bool = False
    sleep_masked: bool = False
    desktop_sleep: int | None = None
    login_screen_sleep: int | None = None
    in_user_manager: bool = False


def power(thorough: bool) -> Power:
    battery = None
    with contextlib.suppress(Exception):  # psutil raises whatever a driver's odd files lead to.
        battery = psutil.sensors_battery()
    settings = parse_logind(line for path in _logind_files() for line in lines(path))
    linger = False
    with contextlib.suppress(KeyError):
        linger = os.path.exists(f"/var/lib/systemd/linger/{pwd.getpwuid(os.getuid()).pw_name}")
    owners = _gnome_power_users() if thorough else {}
    return Power(
        battery=battery.percent if battery else None,
        on_battery=bool(battery and battery.power_plugged is False),
        logind=settings if settings or os.path.isdir("/run/systemd/seats") else None,
        linger=linger,
        system_user=os.getuid() < 1000,
        sleep_masked=os.path.realpath("/etc/systemd/system/suspend.target") == os.devnull,
        desktop_sleep=_gnome_sleep() if os.getuid() in owners else None,
        login_screen_sleep=_gnome_sleep(*_AS_LOGIN_SCREEN) if any("gdm" in name for name in owners.values()) else None,
        in_user_manager=any(re.search(r"/user@\d+\.service/", line) for line in lines("/proc/self/cgroup")),
    )


def _logind_files() -> list[Path]:
    """logind's files, in the order that it reads them. Of two with one name, the one nearer /etc counts."""
    main = [path for folder in _CONFIG_FOLDERS if os.path.exists(path := Path(folder, "logind.conf"))]
    extra = {path.name: path for folder in _CONFIG_FOLDERS for path in Path(folder).glob("logind.conf.d/*.conf")}
    return main[-1:] + [extra[name] for name in sorted(extra)]


def parse_logind(content: Iterable[str]) -> dict[str, str]:
    """Read logind's settings. The last value counts, but lists of users add up until one is empty."""
    settings: dict[str, str] = {}
    for line in content:
        if match := re.match(r"\s*(\w+)\s*=(.*)", line):
            key, value = match[1], match[2].strip()
            earlier = settings.get(key, "") if key.endswith("Users") and value else ""
            settings[key] = f"{earlier} {value}".strip()
    return settings


def _gnome_power_users() -> dict[int, str]:
    """The id and name of each user who runs GNOME's power daemon. The login screen has one of its own."""
    daemons = (process.info for process in psutil.process_iter(["name", "uids", "username"]))
    return {
        each["uids"].real: each["username"] or "" for each in daemons if each["name"] == "gsd-power" and each["uids"]
    }


def _gnome_sleep(*prefix: str) -> int | None:
    ask = (*prefix, "gsettings", "get", "org.gnome.settings-daemon.plugins.power")
    action, seconds = (output(*ask, f"sleep-inactive-ac-{key}") or "" for key in ("type", "timeout"))
    return int(seconds) if action in ("'suspend'", "'hibernate'") and seconds.isdecimal() else None
