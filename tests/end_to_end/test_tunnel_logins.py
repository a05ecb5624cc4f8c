"""The tunnel's logins, against an sshd that drops or refuses them.

With RANKDECK_TEST_OPENSSH set to the folder of an OpenSSH 9.8 or later, that sshd serves. It blocks an address after
a few refusals.
"""

import os
import signal

import pytest

from rankdeck.runner.agent.base.processes import send
from tests.lab import wait_until
from tests.runner.network.network_lab import authorized_keys, operator_only

from .project import temporary_files
from .test_tunnel import logins, tunnelled

OPENSSH = os.environ.get("RANKDECK_TEST_OPENSSH")
# Takes the lock that rankdeck edits authorized_keys under, once the trial's line has come and gone.
SLOW_KEY_LINE = """
cd ~/.ssh
until grep -q rankdeck-tunnel authorized_keys; do sleep 0.01; done
while grep -q rankdeck-tunnel authorized_keys; do sleep 0.002; done
flock . sleep 6
"""
# Takes all places for unauthenticated connections, from the trial's line until sshd has dropped a login.
CROWD = """
import os, socket, time
while "rankdeck-tunnel" not in open(os.path.expanduser("~/.ssh/authorized_keys")).read():
    time.sleep(0.001)
held = socket.create_connection(("127.0.0.1", 22))
while not os.path.exists(os.path.expanduser("~/dropped")):
    time.sleep(0.02)
"""


@pytest.fixture
def pair(make_lab):
    """A lab in which only n2 can log in to n1."""
    lab = make_lab(2, expose=[OPENSSH] if OPENSSH else [])
    if OPENSSH:
        swap = "read pid </run/sshd.pid; kill $pid; while [ -e /run/sshd.pid ]; do sleep 0.05; done"
        # That build wants a /var/empty.
        swap += "; mkdir -p /run/var/empty /run/var/tmp; mount -R /var/tmp /run/var/tmp; mount -R /run/var /var"
        lab["n1"].root("sh", "-c", f"{swap}; {OPENSSH}/bin/sshd -f /etc/ssh/sshd_config -E /run/lab/sshd.log")
        wait_until(lab["n1"].inside("/run/sshd.pid").exists)
    operator_only(lab, lab["n2"])
    return lab


def refusals(host):
    return host.sshd_log.read_text().count("Connection closed by authenticating user")


@pytest.mark.slow
def test_no_login_is_tried_before_its_line_is_written(pair):
    delaying = pair["n1"].popen("sh", "-c", SLOW_KEY_LINE)
    tunnelled(pair).start()
    assert delaying.wait() == 0 and refusals(pair["n1"]) == 0


@pytest.mark.slow
def test_a_login_that_max_startups_drops_is_tried_again(pair):
    n1 = pair["n1"]
    n1.sshd("MaxStartups 1")
    n1.popen(pair.python, "-c", CROWD)
    project = tunnelled(pair)
    launching = pair.rankdeck_process("run", "--detach")
    wait_until(lambda: "axstartups" in n1.sshd_log.read_text().lower(), what="a dropped login")
    n1.write("dropped", "")
    assert launching.wait(120) == 0
    project.await_training()


def test_a_line_that_the_user_removed_is_put_back(pair):
    n1, n2 = pair.hosts
    before = authorized_keys(n1)
    project = tunnelled(pair, restarts=1)
    project.start()
    assert "127.0.0.1" not in (n1.home / ".ssh/authorized_keys").read_text()
    n1.run("sed", "-i", "/rankdeck-tunnel/d", ".ssh/authorized_keys")
    send(logins(n2), signal.SIGKILL)
    project.await_training(attempt=2)
    assert refusals(n1) <= 3
    pair.rankdeck("stop", check=True)
    project.await_nothing_left()
    assert authorized_keys(n1) == before and not temporary_files(n1) + temporary_files(n2)
