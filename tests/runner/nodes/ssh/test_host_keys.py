import asyncio
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.nodes.ssh.known_hosts import parse_known_hosts
from tests.lab.host import make_key

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"


def keygen(*argv):
    return subprocess.run(["ssh-keygen", *argv], check=True, capture_output=True, text=True).stdout


@given(st.binary() | st.text("|1@=a* \n,!").map(str.encode))
def test_no_line_spoils_the_next(junk):
    entries = parse_known_hosts(b"#\n" + junk + f"\nbox {KEY}\n".encode())
    assert [entry for entry in entries if entry.key_for("box")] == [entries[-1]]


async def test_hashed_entries_among_malformed_lines(desk):
    known = desk.ssh / "known_hosts"
    keygen("-H", "-f", known)
    known.write_bytes(b"junk\n|1|x ssh-rsa !\n* ssh-ed25519 AAAA\n\xff\xfe a b\n" + known.read_bytes())
    assert await desk.hostname("n1") == "n1"


@pytest.mark.parametrize("hashing", ["yes", "no"])
async def test_unknown_key_is_shown_once_and_saved_for_ssh_too(desk, n1, hashing):
    n1.sshd("Port 2222")
    desk.configure(f"Port 2222\nHashKnownHosts {hashing}")
    (desk.ssh / "known_hosts").write_text(f"other {KEY}")
    user = desk.attend()
    assert await asyncio.gather(desk.hostname("n1"), desk.hostname("n1")) == ["n1", "n1"]
    fingerprint = keygen("-l", "-f", n1.etc / "ssh/ssh_host_ed25519_key.pub").split()[1]
    assert user.asked == [f"n1 ({n1.address} port 2222) ssh-ed25519 {fingerprint}"]
    old, new = (desk.ssh / "known_hosts").read_text().splitlines()
    assert (old, new.startswith("|1|")) == (f"other {KEY}", hashing == "yes")
    assert desk.lab.operator.run("ssh", "-o", "BatchMode=yes", "n1", "hostname").stdout == "n1\n"


async def test_unknown_key_is_not_taken_unless_accepted(desk, n1):
    (desk.ssh / "known_hosts").unlink()
    down = await desk.failure("n1")
    assert (down.reason, "SHA256:" in down.message, "ssh ops@n1" in down.fix) == ("host key", True, True)
    user = desk.attend(trusts=False)
    await desk.failure("n1")
    await desk.failure("n1")
    assert len(user.asked) == 1
    assert not (desk.ssh / "known_hosts").exists()
    assert "Accepted" not in n1.sshd_log.read_text()
    user.trusts = True
    desk.dialer.forget_refusals()
    assert await desk.hostname("n1") == "n1"


@pytest.mark.parametrize(
    ("checking", "file", "outcome"),
    [
        ("accept-new", "~/new/hosts", "saved"),
        ("no", "~/new/hosts", "saved"),
        ("yes", "~/new/hosts", "refused"),
        ("no", "/dev/null", "accepted"),
        ("ask", "none", "asked"),
        ("accept-new", "/dev/null", "asked"),
    ],
)
async def test_strict_host_key_checking(desk, checking, file, outcome):
    desk.configure(f"StrictHostKeyChecking {checking}\nUserKnownHostsFile {file}")
    user = desk.attend()
    if outcome == "refused":
        assert "StrictHostKeyChecking" in (await desk.failure("n1")).fix
    else:
        assert [await desk.hostname("n1"), await desk.hostname("n1")] == ["n1", "n1"]
    assert len(user.asked) == (outcome == "asked")
    assert (desk.ssh.parent / "new/hosts").exists() == (outcome == "saved")


@pytest.mark.parametrize(("checking", "kind"), [("ask", "ed25519"), ("no", "ed25519"), ("no", "ecdsa")])
async def test_changed_key_is_refused_and_the_fix_works(desk, n1, tmp_path, checking, kind):
    desk.configure(f"StrictHostKeyChecking {checking}")
    (desk.ssh / "known_hosts").write_text(f"{n1.address} {make_key(tmp_path / 'old', kind)}\n")
    user = desk.attend()
    down = await desk.failure("n1")
    assert (down.reason, "has changed" in down.message, user.asked) == ("host key", True, [])
    keygen(*shlex.split(down.fix.partition("ssh-keygen")[2]))
    assert await desk.hostname("n1") == "n1"


async def test_nodes_that_swapped_addresses_are_named_and_no_key_is_to_be_forgotten(make_desk):
    desk = make_desk(2)
    first, second = desk.lab.hosts
    known = desk.ssh / "known_hosts"
    known.write_text(f"{first.address} {second.host_key}\n{second.address} {first.host_key}\n")
    keygen("-H", "-f", known)
    downs = await asyncio.gather(desk.failure("n1"), desk.failure("n2"))
    for down, other in zip(downs, (second, first), strict=True):
        assert f"known as {other.name} ({other.address})" in down.message
        assert down.reason == "host key" and "DHCP" in down.fix and "ssh-keygen" not in down.fix


async def test_known_key_of_a_type_that_is_not_preferred(desk, n1):
    key = make_key(n1.etc / "ssh/ecdsa", "ecdsa")
    n1.sshd("HostKey /etc/ssh/ecdsa")
    (desk.ssh / "known_hosts").write_text(f"{n1.address} {key}\n")
    assert await desk.hostname("n1") == "n1"


async def test_host_key_alias_takes_no_port(desk, n1):
    n1.sshd("Port 2222")
    desk.configure("HostKeyAlias twin")
    assert (await desk.failure("n1:2222")).reason == "host key"
    (desk.ssh / "known_hosts").write_text(f"twin {n1.host_key}\n")
    assert await desk.hostname("n1:2222") == "n1"


async def test_revoked_key(desk, n1):
    (desk.ssh / "known_hosts").write_text(f"{n1.address} {n1.host_key}\n@revoked * {n1.host_key}\n")
    assert "revoked" in (await desk.failure("n1")).message


async def test_certificates_both_ways(desk, n1, tmp_path):
    authority = make_key(tmp_path / "ca")
    sign = ["-s", tmp_path / "ca", "-I", "test", "-n"]
    keygen(*sign, n1.address, "-h", n1.etc / "ssh/ssh_host_ed25519_key.pub")
    keygen(*sign, "ops", desk.ssh / "id_ed25519.pub")
    n1.sshd("HostCertificate /etc/ssh/ssh_host_ed25519_key-cert.pub")
    n1.write(".ssh/authorized_keys", f"cert-authority {authority}\n")
    (desk.ssh / "known_hosts").write_text(f"@cert-authority 10.77.* {authority}\n")
    assert await desk.hostname("n1") == "n1"


async def test_a_certificate_that_does_not_fit_leaves_the_plain_key_to_judge(desk, n1, tmp_path):
    authority = make_key(tmp_path / "ca")
    keygen("-s", tmp_path / "ca", "-I", "test", "-n", "another.name", "-h", n1.etc / "ssh/ssh_host_ed25519_key.pub")
    n1.sshd("HostCertificate /etc/ssh/ssh_host_ed25519_key-cert.pub")
    known, plain = desk.ssh / "known_hosts", f"{n1.address} {n1.host_key}\n"
    known.write_text(f"@cert-authority * {authority}\n")
    assert "is not known" in (await desk.failure("n1")).message
    known.write_text(f"@cert-authority * {authority}\n{plain}")
    assert await desk.hostname("n1") == "n1"
    known.write_text(f"@cert-authority * {authority}\n{plain}@revoked * {authority}\n")
    assert "revoked" in (await desk.failure("n1")).message
