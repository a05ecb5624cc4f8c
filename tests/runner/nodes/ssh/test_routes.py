"""Getting to a node, or learning why not."""

import asyncio
import socket
import subprocess
import sys

import pytest

from rankdeck.runner.nodes.ssh import settings

RELAY = """
import os, select, socket, sys
print("relay: a word on stderr", file=sys.stderr, flush=True)
peer = socket.create_connection((sys.argv[1], sys.argv[2]))
ends = {0: peer.fileno(), peer.fileno(): 1}
while data := os.read(source := select.select(list(ends), [], [])[0][0], 65536):
    os.write(ends[source], data)
"""


def drop(host, rule):
    host.firewall(f"table inet t {{ chain i {{ type filter hook input priority 0; {rule}; }}; }}")


def logins(host):
    return host.sshd_log.read_text().count("Accepted")


async def test_ipv6_with_and_without_a_port(desk, n1):
    for number, host in enumerate((n1, desk.lab.operator), 1):
        if host.root("ip", "address", "add", f"fd77::{number}/64", "dev", "eth0", "nodad", check=False).stderr:
            pytest.skip("this kernel has no IPv6")
    n1.sshd("Port 22", "Port 2222")
    (desk.ssh / "known_hosts").write_text(f"fd77::1,[fd77::1]:2222 {n1.host_key}\n")
    assert (await desk.dialer.connect("fd77::1")).address == "fd77::1"
    assert await desk.hostname("ops@[fd77::1]:2222") == "n1"


async def test_chain_of_jump_hosts(make_desk):
    desk = make_desk(3)
    n1, n2, n3 = desk.lab.hosts
    drop(n2, f"tcp dport 22 ip saddr != {n1.address} drop")
    drop(n3, f"tcp dport 22 ip saddr != {n2.address} drop")
    for config in ("Host n3\nProxyJump n1,ops@n2:22", "Host n3\nProxyJump n2\nHost n2\nProxyJump n1"):
        desk.configure(config)
        assert await desk.hostname("n3") == "n3"
    assert (await desk.dialer.connect("n3")).address is None


async def test_nodes_share_a_jump_host_and_stay_under_max_startups(make_desk):
    desk = make_desk(2)
    n1, n2 = desk.lab.hosts
    n2.sshd("MaxStartups 10")
    desk.configure("Host n2\nProxyJump n1")
    links = await asyncio.gather(*(desk.dialer.connect("n2") for _ in range(20)))
    assert (logins(n1), logins(n2)) == (1, 20)
    links[0].close()
    assert await desk.output(links[1], "hostname") == b"n2\n"


async def test_lost_jump_host_is_dialled_again(desk, n1):
    desk.configure("Host op\nProxyJump n1")
    channel = await (await desk.dialer.connect("op")).shell()
    n1.halt()
    assert await channel.read() == b""
    assert "Jump host n1" in (await desk.failure("op")).message
    n1.boot()
    assert await desk.hostname("op") == "op"


async def test_jump_host_key_is_checked(desk):
    desk.configure("Host op\nProxyJump n1")
    operator = desk.lab.operator
    (desk.ssh / "known_hosts").write_text(f"{operator.address} {operator.host_key}\n")
    down = await desk.failure("op")
    assert (down.reason, down.message.startswith("Jump host n1")) == ("host key", True)
    user = desk.attend()
    assert (await desk.hostname("op"), len(user.asked)) == ("op", 1)


async def test_failures_behind_a_jump_host(desk, n1):
    desk.configure("Host * !n1\nProxyJump n1")
    assert (await desk.failure("op:2222")).reason == "refused"
    assert (await desk.failure("nowhere")).reason == "name"
    assert (await desk.failure("10.77.1.1")).reason == "no route"
    n1.sshd("AllowTcpForwarding no")
    desk.attend()
    assert "AllowTcpForwarding" in (await desk.failure("op")).fix
    desk.configure("ProxyJump n1")
    assert "loop" in (await desk.failure("op")).message


async def test_proxy_command(desk, tmp_path):
    (tmp_path / "relay.py").write_text(RELAY)
    desk.configure(f"ProxyCommand '{sys.executable}' {tmp_path}/relay.py %h %p")
    link = await desk.dialer.connect("n1")
    assert (link.address, await desk.output(link, "hostname")) == (None, b"n1\n")
    assert "Connection refused" in (await desk.failure("n1:2222")).message
    desk.configure("ProxyCommand no-such-program %h")
    assert "no-such-program" in (await desk.failure("n1")).message


async def test_reasons(desk, n1, monkeypatch):
    def no_dns(host, *query, flags=0, **options):
        return look_up(host, *query, flags=flags if host == "localhost" else socket.AI_NUMERICHOST, **options)

    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", no_dns)
    expected = {"nowhere": "name", "a..b": "name", "-v": "name", "n1:2222": "refused", "10.77.1.1": "no route"}
    for host, reason in expected.items():
        down = await desk.failure(host)
        assert (down.reason, bool(down.fix)) == (reason, True)
    (desk.ssh / "known_hosts").write_text(f"localhost {desk.lab.operator.host_key}\n")
    assert await desk.hostname("localhost") == "op"


async def test_silent_hosts_time_out(desk, n1, monkeypatch):
    monkeypatch.setattr(settings, "CONNECT_TIMEOUT", 0.3)
    drop(n1, "drop")
    with socket.create_server(("127.0.0.1", 2222)):
        failures = await asyncio.gather(desk.failure("n1"), desk.failure("127.0.0.1:2222"))
    assert [down.reason for down in failures] == ["time-out", "time-out"]


def test_stuck_name_lookups_hold_up_neither_other_nodes_nor_the_exit(desk):
    script = """
import asyncio, socket, threading
from rankdeck.runner.nodes.ssh.dialer import SshDialer
look_up = socket.getaddrinfo
socket.getaddrinfo = lambda *query, **flags: look_up(*query, **flags) if flags else threading.Event().wait()
async def main():
    dialer = SshDialer(None)
    stuck = [asyncio.ensure_future(dialer.connect(f"slow{number}")) for number in range(40)]
    print((await dialer.connect("n1")).address, any(task.done() for task in stuck))
    dialer.close()
asyncio.run(main())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (result.stdout, result.stderr) == ("10.77.0.11 False\n", "")
