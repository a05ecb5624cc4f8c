"""The test hosts are what the other tests take them for."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.lab import nvml, wait_until
from tests.lab.cluster import CHECKOUT
from tests.lab.limits import unified_parent

READ_GPU = """
import json, pynvml as n
def ask(call, *arguments):
    try:
        return call(*arguments)
    except (n.NVMLError, UnicodeDecodeError) as error:
        return type(error).__name__
if (failure := ask(n.nvmlInit)) or not hasattr(gpu := ask(n.nvmlDeviceGetHandleByIndex, 0), "contents"):
    print(json.dumps({"error": failure or gpu}))
else:
    print(json.dumps({
        "count": n.nvmlDeviceGetCount(),
        "uuid": n.nvmlDeviceGetUUID(gpu),
        "name": ask(n.nvmlDeviceGetName, gpu),
        "busy": ask(lambda: n.nvmlDeviceGetUtilizationRates(gpu).gpu > 50),
        "gib": n.nvmlDeviceGetMemoryInfo(gpu, n.nvmlMemory_v2).total >> 30,
        "hot": n.nvmlDeviceGetTemperatureV(gpu, 0) > 80,
        "limit": ask(n.nvmlDeviceGetPowerManagementLimit, gpu),
        "throttle": n.nvmlDeviceGetCurrentClocksEventReasons(gpu),
        "processes": [[p.pid, p.usedGpuMemory] for p in n.nvmlDeviceGetComputeRunningProcesses(gpu)],
    }))
"""


def reaches(lab, name):
    return lab.operator.run("ssh", "-o", "ConnectTimeout=1", name, "true", check=False).returncode == 0


def test_hosts_are_separate_stock_machines(lab):
    script = "id -un; getent hosts $(hostname); ip route show default; touch /tmp/mine; command -v torchrun"
    assert lab.operator.run("ssh", "n1", script, check=False).stdout.split() == ["ops", "127.0.1.1", "n1"]
    assert lab["n1"].inside("/tmp/mine").exists()
    assert not lab["n2"].inside("/tmp/mine").exists()
    find = "from importlib.util import find_spec as f; print(bool(f('torch')), bool(f('rankdeck')))"
    assert lab["n1"].run(lab.python, "-c", find).stdout == "True False\n"
    assert lab["n1"].run(lab.operator_python, "-c", find).stdout == "True True\n"
    assert "Read-only" in lab["n1"].root("touch", CHECKOUT / "written", check=False).stderr


def test_a_private_folder_is_exposed_without_opening_it(make_lab, tmp_path):
    (tmp_path / "file").write_text("seen")
    tmp_path.chmod(0o700)
    assert make_lab(0, expose=[tmp_path]).operator.run("cat", tmp_path / "file").stdout == "seen"
    assert tmp_path.stat().st_mode & 0o777 == 0o700


def test_power_cut_ends_processes_and_keeps_the_home_folder(make_lab):
    lab = make_lab(1)
    host = lab["n1"]
    host.write("kept", "yes")
    sleeper = host.popen("sleep", "600")
    wait_until(lambda: [p.pid for p in host.processes()] == [sleeper.pid])
    host.power_off()
    assert sleeper.returncode == -signal.SIGKILL
    host.power_on()
    wait_until(lambda: reaches(lab, "n1"))
    assert host.run("cat", "kept").stdout == "yes"


def test_a_listed_process_can_be_read_after_it_has_ended(make_lab):
    host = make_lab(1)["n1"]
    with host.popen("cat", "-u", env={"MARK": "1"}, stdin=subprocess.PIPE) as echo:
        # A program gets its name before its arguments and environment, so only its answer shows that it has started.
        print("up", file=echo.stdin, flush=True)
        assert echo.stdout.readline() == "up\n"
        (listed,) = [each for each in host.processes() if each.info["name"] == "cat"]
    assert not listed.is_running()
    assert (listed.info["cmdline"], listed.info["environ"]["MARK"]) == (["cat", "-u"], "1")


@pytest.mark.slow
def test_faults_bite_and_can_be_lifted(make_lab):
    lab = make_lab(1)
    host = lab["n1"]
    drop = "table inet t { chain i { type filter hook input priority 0; policy drop; }; }"
    for fault, repair in (
        (host.cut, host.mend),
        (host.freeze, host.thaw),
        (lambda: host.firewall(drop), lambda: host.firewall("")),
    ):
        fault()
        assert not reaches(lab, "n1")
        repair()
        wait_until(lambda: reaches(lab, "n1"))
    host.rate("1mbit")
    assert "1Mbit" in host.root("tc", "qdisc").stdout
    host.cpu_quota(0.2)
    spin = "import time\nt = time.time()\nwhile time.time() < t + 1: pass\nprint(time.process_time())"
    assert float(host.run("python3", "-c", spin).stdout) < 0.4
    host.cpu_quota(None)
    host.memory_limit(64 << 20)
    assert host.run("python3", "-c", "b'x' * (1 << 30)", check=False).returncode == -signal.SIGKILL


def test_nothing_is_left_when_the_tests_are_killed(needs_lab):
    script = "from tests.lab import Lab\nwith Lab(1) as lab: lab['n1'].freeze(); print(lab.folder, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=CHECKOUT, text=True, **pipes) as owner:
        folder = Path(owner.stdout.readline().strip())
        assert folder.name.startswith("rankdeck-lab-")
        started = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    wait_until(lambda: not folder.exists())
    wait_until(lambda: not any(Path(f"/proc/{process.pid}/exe").exists() for process in started))
    assert not list(Path("/sys/fs/cgroup").glob(f"**/{folder.name}-*"))


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ("desktop", {"gib": 16, "busy": True, "limit": 300_000, "processes": [[7, 1024]]}),
        ("laptop", {"limit": "NVMLError_NotSupported", "throttle": 0x20, "hot": True}),
        ("wsl2", {"name": "UnicodeDecodeError", "busy": "NVMLError_Unknown", "processes": [[7, None]]}),
        ("failing-driver", {"error": "NVMLError_LibRmVersionMismatch"}),
        ("server", {"count": 8}),
    ],
)
def test_gpu_profiles(profile, expected, tmp_path):
    nvml.write_state(tmp_path / "state", compute=[(0, 7, 1024)])
    environment = {**os.environ, **nvml.environment(profile, tmp_path / "state")}
    seen = json.loads(subprocess.check_output([sys.executable, "-c", READ_GPU], env=environment))
    assert {key: seen[key] for key in expected} == expected


def test_logins_see_their_own_gpus(make_lab):
    lab = make_lab(2)

    def read(host):
        return json.loads(lab.operator.run("ssh", host.name, lab.python, input=READ_GPU).stdout)

    for host in lab.hosts:
        host.gpus("desktop")
    assert read(lab["n1"])["uuid"] != read(lab["n2"])["uuid"]
    lab["n1"].gpu_state(lost=[0])
    assert read(lab["n1"]) == {"error": "NVMLError_GpuIsLost"}


def test_a_host_whose_process_1_has_died_leads_to_no_other_process(lab):
    host = lab["n1"]
    (init,) = psutil.Process(host._machine.pid).children()
    init.kill()
    host._machine.wait()
    assert host._pids() == [] and not os.path.exists(host.inside("/tmp"))
    with pytest.raises(OSError):
        host.run("true")


@pytest.mark.parametrize(("limit", "parent"), [("max", "slice"), ("1000000", "slice/scope")])
def test_a_host_stays_inside_an_outer_memory_limit_of_cgroup_v2(tmp_path, limit, parent):
    (own := tmp_path / "slice/scope").mkdir(parents=True)
    for group, handed_down in ((tmp_path, "cpu memory"), (own.parent, "cpu memory"), (own, "")):
        (group / "cgroup.subtree_control").write_text(handed_down)
    (own / "memory.max").write_text(limit)
    assert unified_parent(own, tmp_path) == tmp_path / parent
