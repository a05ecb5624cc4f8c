"""An operator in this process, with lab hosts to dial."""

import asyncio
import contextlib

import pytest

from rankdeck.runner.nodes.link import NodeDown
from rankdeck.runner.nodes.ssh import config
from rankdeck.runner.nodes.ssh.dialer import SshDialer


class User:
    """A Prompter that gives prepared answers and notes what it was asked."""

    def __init__(self, secrets, trusts):
        self.secrets = list(secrets)
        self.trusts = trusts
        self.asked = []
        self.before_answering = lambda: asyncio.sleep(0.01)
        self._busy = False

    async def _note(self, question):
        assert not self._busy, "two questions at once"
        self._busy = True
        self.asked.append(question)
        await self.before_answering()
        self._busy = False

    async def secret(self, question):
        await self._note(question)
        return self.secrets.pop(0)

    async def trust(self, host, fingerprint):
        await self._note(f"{host} {fingerprint}")
        return self.trusts


class Desk:
    def __init__(self, lab):
        self.lab = lab
        self.ssh = lab.operator.home / ".ssh"
        self.dialer = SshDialer(None)
        self._stock_config = (self.ssh / "config").read_text()

    def configure(self, text):
        """Put `text` ahead of the lab's own aliases."""
        (self.ssh / "config").write_text(f"{text}\n{self._stock_config}")

    def attend(self, *secrets, trusts=True):
        """Start again, with someone at the terminal."""
        user = User(secrets, trusts)
        self.dialer.close()
        self.dialer = SshDialer(user)
        return user

    async def output(self, link, script):
        channel = await link.shell()
        channel.write(f"{script}\nexit\n".encode())
        received = b""
        while chunk := await channel.read():
            received += chunk
        return received

    async def hostname(self, host, identity_file=None):
        link = await self.dialer.connect(host, identity_file)
        return (await self.output(link, "hostname")).decode().strip()

    async def failure(self, host, identity_file=None):
        with pytest.raises(NodeDown) as caught:
            await self.dialer.connect(host, identity_file)
        return caught.value


@pytest.fixture(autouse=True)
def system_config(tmp_path, monkeypatch):
    """Stands where /etc/ssh/ssh_config does, so that this machine's own has no say."""
    monkeypatch.setattr(config, "SYSTEM_CONFIG", str(tmp_path / "ssh_config"))
    return tmp_path / "ssh_config"


@pytest.fixture
async def make_desk(make_lab):
    async with contextlib.AsyncExitStack() as stack:

        def make(count):
            desk = Desk(make_lab(count))
            stack.enter_context(desk.lab.as_operator())
            stack.push_async_callback(asyncio.sleep, 0)
            stack.callback(lambda: desk.dialer.close())
            return desk

        yield make


@pytest.fixture
async def desk(make_desk):
    return make_desk(1)


@pytest.fixture
def n1(desk):
    return desk.lab["n1"]
