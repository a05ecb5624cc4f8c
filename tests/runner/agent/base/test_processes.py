"""Signals reach only the process that was meant."""

import signal
import subprocess
import sys

import pytest

from rankdeck.runner.agent.base import processes
from rankdeck.runner.agent.base.environment import RUN_MARKER
from tests.lab import wait_until

REUSE = """
import signal, subprocess, time
from rankdeck.runner.agent.base import processes

first = subprocess.Popen(["sleep", "60"])
remembered = processes.find(first.pid)
first.kill(), first.wait()
time.sleep(0.05)  # Start times are counted in hundredths of a second.
open("/proc/sys/kernel/ns_last_pid", "w").write(str(first.pid - 1))
second = subprocess.Popen(["sleep", "60"])
assert second.pid == first.pid
processes.send([remembered], signal.SIGKILL)
second.terminate()
print(processes.is_alive(remembered), second.wait())
"""


@pytest.mark.usefixtures("needs_lab")
def test_a_reused_pid_is_never_signalled():
    command = ["unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-c", REUSE]
    assert subprocess.check_output(command, text=True).split() == ["False", str(-signal.SIGTERM)]


def test_a_marker_finds_only_its_own_run(tmp_path):
    markers = [f"{tmp_path}/run.1.a", f"{tmp_path}/run.1.ab"]
    ours, theirs = (subprocess.Popen(["sleep", "60"], env={RUN_MARKER: marker}) for marker in markers)
    wait_until(lambda: all(map(processes.marked, markers)))
    processes.kill_all(lambda: processes.marked(markers[0]), 30)
    theirs.terminate()
    assert (ours.wait(), theirs.wait()) == (-signal.SIGKILL, -signal.SIGTERM)


HIDDEN = """
import os, subprocess, psutil
from rankdeck.runner.agent.base import processes

subprocess.run(["mount", "-t", "proc", "-o", "hidepid=1", "proc", "/proc"], check=True)
if os.fork():
    raise SystemExit(os.wait()[1])
os.setgroups([]), os.setgid(4242), os.setuid(4242)
shell = subprocess.Popen(["sh", "-c", "sleep 60 & echo $!; wait"], stdout=subprocess.PIPE, cwd="/")
family = [shell.pid, int(shell.stdout.readline())]
print([process.pid for process in processes.below(psutil.Process())] == family)
"""


@pytest.mark.usefixtures("needs_lab")
def test_descendants_are_found_where_other_users_processes_may_not_be_read():
    command = ["unshare", "--pid", "--fork", "--mount", sys.executable, "-c", HIDDEN]
    assert subprocess.check_output(command, text=True).strip() == "True"
