import asyncio
import os

import pytest

from rankdeck.runner.nodes.link import NodeDown
from rankdeck.runner.nodes.ssh import handshake


async def test_bytes_pass_unchanged_past_a_flood_on_stderr(desk):
    link = await desk.dialer.connect("n1")
    assert (link.address, link.is_windows) == ("10.77.0.11", False)
    channel = await link.shell()
    data = os.urandom(1 << 20)
    channel.write(b"head -c 9000000 /dev/zero >&2; echo end >&2; echo; exec head -c %d\n" % len(data))
    assert await channel.read() == b"\n"
    channel.write(data)
    received = b""
    while chunk := await channel.read():
        received += chunk
    assert received == data
    assert (await channel.errors()).endswith("\0end\n")


async def test_other_login_shells(desk, n1):
    n1.write(".cshrc", "echo welcome\n")
    for shell in ("/usr/bin/tcsh", "/usr/bin/fish"):
        n1.login_shell(shell)
        assert (await desk.output(await desk.dialer.connect("n1"), "x=$((6*7)); echo $x")).endswith(b"42\n")


async def test_windows_is_told_by_its_banner(desk, n1):
    n1.sshd("VersionAddendum OpenSSH_for_Windows_9.5")
    assert (await desk.dialer.connect("n1")).is_windows


async def test_forward(desk):
    link = await desk.dialer.connect("n1")
    reader, writer = await asyncio.open_connection("127.0.0.1", await link.forward(22))
    assert (await reader.readline()).startswith(b"SSH-2.0")
    writer.close()


async def test_dead_peer_is_noticed(desk, n1, monkeypatch):
    monkeypatch.setattr(handshake, "KEEPALIVE_INTERVAL", 0.5)
    link = await desk.dialer.connect("n1")
    channel = await link.shell()
    n1.cut()
    channel.write(bytes(4 << 20))
    with pytest.raises(ConnectionError):
        await channel.drain()
    assert await channel.read() == b""
    channel.write(b"too late")
    with pytest.raises(ConnectionError):
        await channel.drain()
    for use in (link.shell, lambda: link.forward(22)):
        with pytest.raises(NodeDown):
            await use()


async def test_closing_the_dialer_ends_the_commands(desk, n1):
    channel = await (await desk.dialer.connect("n1")).shell()
    channel.write(b"echo\n")
    assert (await channel.read(), bool(n1.processes())) == (b"\n", True)
    desk.dialer.close()
    assert await channel.read() == b""
    while n1.processes():
        await asyncio.sleep(0.02)


@pytest.mark.slow
async def test_sixty_four_hosts_at_once(make_desk):
    desk = make_desk(64)
    names = [host.name for host in desk.lab.hosts]
    assert await asyncio.gather(*map(desk.hostname, names)) == names
