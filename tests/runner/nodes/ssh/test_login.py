import asyncio
import subprocess

import asyncssh
import pytest

from rankdeck.runner.nodes.ssh import dialer, settings
from tests.lab import wait_until
from tests.lab.host import make_key

PASSWORD = "pässword 1"
METHODS = {
    "password": ["PasswordAuthentication yes"],
    "keyboard-interactive": ["KbdInteractiveAuthentication yes", "UsePAM yes"],
}


def ask_for_password(host, *lines, method="password"):
    host.write(".ssh/authorized_keys", "")
    host.password(PASSWORD)
    host.sshd(*lines, *METHODS[method])


def lock_key(path, *options):
    subprocess.run(["ssh-keygen", "-qp", "-a1", "-P", "", "-N", "sesame", *options, "-f", path], check=True)


def connections(host):
    return host.sshd_log.read_text().count("Connection from")


@pytest.fixture
def agent(desk, tmp_path, monkeypatch):
    """Adds keys to a running ssh-agent."""
    socket = tmp_path / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as process:
        wait_until(socket.exists)
        monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
        yield lambda *paths: subprocess.run(["ssh-add", "-q", *paths], check=True)
        process.terminate()


async def test_agent_spares_the_passphrase(desk, agent):
    agent(desk.ssh / "id_ed25519")
    lock_key(desk.ssh / "id_ed25519")
    assert await desk.hostname("n1") == "n1"
    (desk.ssh / "id_ed25519").unlink()
    assert await desk.hostname("n1") == "n1"
    desk.configure("IdentitiesOnly yes")
    assert await desk.hostname("n1") == "n1"
    (desk.ssh / "id_ed25519.pub").unlink()
    assert (await desk.failure("n1")).reason == "login"


async def test_identity_file_goes_before_a_crowded_agent(desk, agent, tmp_path):
    for number in range(7):
        make_key(tmp_path / f"key{number}")
        agent(tmp_path / f"key{number}")
    (desk.ssh / "id_ed25519").rename(desk.ssh / "my key")
    assert "identity_file" in (await desk.failure("n1")).fix
    assert await desk.hostname("n1", "~/.ssh/my key") == "n1"


async def test_a_key_in_both_a_file_and_the_agent_costs_one_try(desk, n1, agent):
    agent(desk.ssh / "id_ed25519")
    ask_for_password(n1, "MaxAuthTries 2")
    desk.attend(PASSWORD)
    assert await desk.hostname("n1") == "n1"


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
async def test_a_certificate_works_with_a_key_in_the_agent(desk, n1, agent, tmp_path, kind):
    key = desk.ssh / "id_ed25519"
    key.unlink()
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-b1024", "-N", "", "-f", key], check=True)
    agent(key)
    n1.write(".ssh/authorized_keys", f"cert-authority {make_key(tmp_path / 'ca')}\n")
    subprocess.run(["ssh-keygen", "-qs", tmp_path / "ca", "-I", "test", "-n", "ops", f"{key}.pub"], check=True)
    key.rename(tmp_path / "key")
    assert await desk.hostname("n1") == "n1"
    # As with a forwarded agent, which holds the certificate too.
    (desk.ssh / "id_ed25519-cert.pub").rename(tmp_path / "key-cert.pub")
    agent(tmp_path / "key")
    assert await desk.hostname("n1") == "n1"


async def test_dead_agent_is_passed_over(desk, tmp_path, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(tmp_path / "gone"))
    assert await desk.hostname("n1") == "n1"


async def test_passphrase_is_asked_once_for_all_nodes(make_desk):
    desk = make_desk(2)
    lock_key(desk.ssh / "id_ed25519")
    (desk.ssh / "id_ed25519.pub").unlink()
    assert "ssh-add" in (await desk.failure("n1")).fix
    user = desk.attend("typo", "sesame")
    assert await asyncio.gather(desk.hostname("n1"), desk.hostname("n2")) == ["n1", "n2"]
    assert [question.startswith("That was wrong") for question in user.asked] == [False, True]


async def test_passphrase_of_an_unwanted_key_is_not_asked(desk, n1):
    make_key(desk.ssh / "id_ecdsa", "ecdsa")
    lock_key(desk.ssh / "id_ecdsa")
    (desk.ssh / "id_ecdsa.pub").unlink()
    ask_for_password(n1)
    user = desk.attend(PASSWORD)
    assert await desk.hostname("n1") == "n1"
    assert user.asked == [f"Password for ops@{n1.address}"]


async def test_encrypted_rsa_key_in_the_old_format(desk, n1):
    key = desk.ssh / "id_rsa"
    subprocess.run(["ssh-keygen", "-q", "-trsa", "-b1024", "-mPEM", "-Nsesame", "-f", key], check=True)
    n1.write(".ssh/authorized_keys", key.with_suffix(".pub").read_text())
    key.with_suffix(".pub").unlink()
    desk.attend("sesame")
    assert await desk.hostname("n1") == "n1"


@pytest.mark.parametrize("method", METHODS)
async def test_password_is_asked_once_for_each_host_and_never_stored(make_desk, method):
    desk = make_desk(2)
    for host in desk.lab.hosts:
        ask_for_password(host, method=method)
    down = await desk.failure("n1")
    assert (down.reason, "wants a password" in down.message) == ("login", True)
    assert "ssh-copy-id ops@n1" in down.fix
    user = desk.attend(PASSWORD, PASSWORD)
    assert await asyncio.gather(*map(desk.hostname, ["n1", "n2", "n1"])) == ["n1", "n2", "n1"]
    assert await desk.hostname("n2") == "n2"
    assert sorted(user.asked) == [f"Password for ops@{host.address}" for host in desk.lab.hosts]
    assert await desk.hostname("op") == "op"
    assert (desk.dialer.used_password("n1"), desk.dialer.used_password("op")) == (True, False)
    files = [path for path in desk.ssh.parent.rglob("*") if path.is_file()]
    assert not any(PASSWORD.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize("method", ["password", pytest.param("keyboard-interactive", marks=pytest.mark.slow)])
async def test_mistyped_password_is_asked_again(desk, n1, method):
    ask_for_password(n1, method=method)
    user = desk.attend("typo", PASSWORD)
    assert [await desk.hostname("n1"), await desk.hostname("n1")] == ["n1", "n1"]
    assert [question.startswith("That was not accepted") for question in user.asked] == [False, True]


async def test_failed_login_is_not_repeated(desk, n1, monkeypatch):
    ask_for_password(n1, "LogLevel VERBOSE")
    user = desk.attend("one", "two", "three", PASSWORD)
    monkeypatch.setattr(dialer, "LOGIN_PAUSE", 0)
    down = await desk.failure("n1")
    assert "not accepted" in down.message and "three" not in down.message
    monkeypatch.setattr(dialer, "LOGIN_PAUSE", 600)
    for _ in range(3):
        assert (await desk.failure("n1")).reason == "login"
    assert (connections(n1), n1.sshd_log.read_text().count("Failed password"), len(user.asked)) == (2, 3, 3)
    desk.dialer.forget_refusals()
    assert await desk.hostname("n1") == "n1"


async def test_batch_mode_asks_nothing(desk, n1):
    ask_for_password(n1)
    desk.configure("BatchMode yes")
    user = desk.attend(PASSWORD)
    assert ((await desk.failure("n1")).reason, user.asked) == ("login", [])


async def test_wrong_user_and_missing_key_are_named(desk):
    assert "nobody@10.77.0.11 accepted none" in (await desk.failure("nobody@n1")).message
    assert "/gone does not exist" in (await desk.failure("nobody@n1", "~/gone")).message


@pytest.mark.slow
async def test_time_at_a_prompt_is_not_counted(desk, n1, monkeypatch):
    monkeypatch.setattr(settings, "CONNECT_TIMEOUT", 3)
    ask_for_password(n1, "LogLevel VERBOSE")
    desk.attend(PASSWORD).before_answering = lambda: asyncio.sleep(4)
    assert (await desk.hostname("n1"), connections(n1)) == ("n1", 1)


async def test_answer_outlives_the_connection_that_asked(desk, n1):
    ask_for_password(n1)
    user = desk.attend(PASSWORD)

    async def hang_up():
        n1.halt()
        n1.boot()
        await desk.hostname("op")  # By now the event loop has seen the connection end.

    user.before_answering = hang_up
    assert (await desk.hostname("n1"), len(user.asked)) == ("n1", 1)


async def test_open_question_delays_no_other_node(desk, n1):
    ask_for_password(n1)
    user = desk.attend(PASSWORD)
    asked, answered = asyncio.Event(), asyncio.Event()
    user.before_answering = lambda: asked.set() or answered.wait()
    waiting = asyncio.ensure_future(desk.hostname("n1"))
    await asked.wait()
    assert await desk.hostname("op") == "op"
    answered.set()
    assert await waiting == "n1"


async def test_one_time_code_is_asked_for_every_connection(desk):
    codes = ["111111", "222222"]

    class TwoFactor(asyncssh.SSHServer):
        """Stands in for a PAM module that Debian does not install."""

        def kbdint_auth_supported(self):
            return True

        def get_kbdint_challenge(self, *_):
            return "", "", "", [("Password: ", False), ("\x1bVerification code: ", False)]

        def validate_kbdint_response(self, _, responses):
            return list(responses) == [PASSWORD, codes.pop(0)]

    key = asyncssh.generate_private_key("ssh-ed25519")
    async with asyncssh.listen("127.0.0.1", 2222, server_factory=TwoFactor, server_host_keys=[key]):
        desk.configure("StrictHostKeyChecking accept-new")
        user = desk.attend(PASSWORD, *codes)
        for _ in range(2):
            (await desk.dialer.connect("127.0.0.1:2222")).close()
    assert [question.partition(" for ")[0] for question in user.asked] == ["Password", *["Verification code"] * 2]
