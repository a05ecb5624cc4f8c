"""Facts about Windows. PowerShell's answers here are model-written, and a shell script stands in for it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.agent.machine import windows
from rankdeck.runner.agent.machine.windows import HyperVRule, WslConfig, parse_answer, parse_wslconfig, read_wslconfig

WSLCONFIG = '# mine\r\n[WSL2]\r\n  networkingMode = "mirrored"  # new\r\nmemory=8GB\r\nmemory=1GB\r\nstray\r\n'
SETTINGS = {"wsl2.networkingmode": "mirrored", "wsl2.memory": "8GB"}
ANSWER = {
    "build": 26100,
    "profile": "C:\\Users\\Zoë K",
    "memory_total": 34_000_000_000,
    "hyperv_inbound": "Block",
    "hyperv_rules": [{"name": "ssh", "action": "Allow", "protocol": "TCP", "local_ports": "2222"}],
    "firewall_products": ["Norton 360"],
    "drive_free": None,
}


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """C:, as an SSH login sees it: nothing of it is on PATH."""
    monkeypatch.setattr(windows, "_drives", lambda: {"c": tmp_path})
    monkeypatch.setattr(windows, "_answers", [])
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/usr/bin:/bin")
    program(tmp_path / "bin/wslinfo", "echo nat")
    (tmp_path / "Users/Zoë K").mkdir(parents=True)
    (tmp_path / "Users/Zoë K/.wslconfig").write_bytes(WSLCONFIG.encode("utf-16"))
    return tmp_path


def program(path, script):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def powershell(drive, script):
    program(drive / "Windows/System32/WindowsPowerShell/v1.0/powershell.exe", script)


def test_facts_are_gathered_once_for_callers_close_together(drive):
    (drive / "answer").write_text(f"\ufeffnoise\r\nrankdeck-windows:{json.dumps(ANSWER)}\r\n")
    powershell(drive, f"cat {drive}/answer; rm {drive}/answer; echo '#< CLIXML' >&2")
    facts = windows.windows_facts()
    assert (facts.networking_mode, facts.build, facts.error, facts.drive_free) == ("nat", 26100, None, None)
    assert facts.hyperv_rules == (HyperVRule("ssh", "Allow", "TCP", "2222"),)
    assert facts.wslconfig == WslConfig(SETTINGS, "utf-16-le")
    assert windows.windows_facts() == facts


@pytest.mark.parametrize(
    ("script", "error"),
    [(None, "was not found"), ("exec sleep 30", "did not answer within"), ("echo vsock failed >&2", "vsock failed")],
)
def test_without_powershell_the_rest_is_still_read(drive, monkeypatch, script, error):
    if script:
        powershell(drive, script)
    if "sleep" in (script or ""):
        monkeypatch.setattr(windows, "POWERSHELL_TIMEOUT", 0.2)
    facts = windows.windows_facts()
    assert error in facts.error
    assert (facts.networking_mode, facts.wslconfig.settings, facts.build) == ("nat", SETTINGS, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_wslconfig_in_any_encoding(encoding):
    assert parse_wslconfig(f"{WSLCONFIG}# é".encode(encoding)).settings == SETTINGS


def test_no_file_differs_from_no_folder_and_from_notepads_name(tmp_path):
    assert read_wslconfig(tmp_path / "unknown") is None
    assert read_wslconfig(tmp_path) == WslConfig()
    (tmp_path / ".wslconfig.txt").write_text(WSLCONFIG)
    assert read_wslconfig(tmp_path).misnamed == ".wslconfig.txt"


@given(st.binary())
def test_any_bytes_are_read_without_raising(data):
    assert all(key == key.lower() for key in parse_wslconfig(data).settings)
    assert parse_answer(b"rankdeck-windows:[" + data).error
