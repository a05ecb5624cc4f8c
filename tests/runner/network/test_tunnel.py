"""Planning a tunnel between test hosts, what stops one, and what its key and its relay allow."""

import asyncio
import json
import os
import subprocess

import pytest

from rankdeck.runner.agent.model.tunnel_plan import rank_environment
from rankdeck.runner.agent.tunnel import ssh, trial
from rankdeck.runner.config import load_config
from rankdeck.runner.network.check import check_network
from rankdeck.runner.network.port_monitor import PortMonitor
from rankdeck.runner.network.tunnel import tunnel_up, with_keys
from rankdeck.runner.rank import preload
from tests.lab.host import make_key

from .network_lab import authorized_keys, configure, connected, faults, operator_only, shut

WRAPPER = 'ForceCommand eval "$SSH_ORIGINAL_COMMAND"'


def config(lab, tunnel="always", **settings):
    path = configure(lab, **settings).path
    path.write_text(f'tunnel = "{tunnel}"\n{path.read_text()}')
    return load_config(path)


async def check(cluster):
    return await check_network(cluster, list(cluster.nodes), None, thorough=False)


async def test_each_obstacle_is_named_and_one_working_direction_is_enough(make_lab, monkeypatch):
    lab = make_lab(2)
    n1, n2 = lab.hosts
    before = authorized_keys(n1, n2)
    async with connected(lab, config(lab)) as cluster:
        n1.sshd("AllowTcpForwarding no")
        report = await check(cluster)
        assert not report.findings and [(link.client, link.server) for link in report.tunnel.links] == [("n1", "n2")]
        operator_only(lab, n2)
        assert faults(await check(cluster)) == [("tunnel-forwarding-forbidden", "n1", "error")]
        n1.sshd("AuthorizedKeysFile /etc/ssh/keys")
        assert faults(await check(cluster)) == [("tunnel-key-refused", "n1", "error")]
        for line, seen in (("StreamLocalBindUnlink yes", "replaced a file"), (WRAPPER, "another command")):
            n1.sshd(line)
            (found,) = (await check(cluster)).findings
            assert (found.id, found.node) == ("tunnel-key-too-wide", "n1") and seen in found.evidence
        n1.sshd("AllowTcpForwarding local")
        (n1.home / ".ssh").chmod(0o500)
        (found,) = (await check(cluster)).findings
        assert (found.id, found.node) == ("tunnel-key-refused", "n1") and "Permission denied" in found.evidence
        (n1.home / ".ssh").chmod(0o700)
        operator_only(lab, n1)
        (found,) = (await check(cluster)).findings
        assert found.id == "tunnel-no-route" and f"let n2 reach TCP port 22 of n1 ({n1.address})" in found.fix
        shut(n1, allowed="22")
        assert not (await check(cluster)).findings
        with monkeypatch.context() as patch:
            patch.setattr(preload, "_LIBRARIES", "/nowhere/tunnel-")
            assert {found.id for found in (await check(cluster)).findings} == {"tunnel-no-library"}
        n2.root("mount", "--bind", "/dev/null", "/usr/bin/ssh")
        assert faults(await check(cluster)) == [("tunnel-no-client", "n2", "error")]
    assert authorized_keys(n1, n2) == before


async def test_only_the_host_key_that_the_operator_saw_is_accepted(make_lab):
    lab = make_lab(2)
    operator_only(lab, lab["n2"])
    async with connected(lab, config(lab)) as cluster:
        make_key(lab["n1"].etc / "ssh/other")
        (lab["n1"].etc / "ssh/other").replace(lab["n1"].etc / "ssh/ssh_host_ed25519_key")
        (lab["n1"].etc / "ssh/other.pub").replace(lab["n1"].etc / "ssh/ssh_host_ed25519_key.pub")
        lab["n1"].sshd()
        (found,) = (await check(cluster)).findings
        assert found.id == "tunnel-no-route" and "Host key verification failed" in found.evidence


async def test_the_key_allows_the_relay_and_nothing_else(make_lab):
    lab = make_lab(2)
    n1, n2 = lab.hosts
    async with connected(lab, config(lab)) as cluster:
        node = with_keys((await check(cluster)).tunnel, "run key").node("n1")
        admitting = cluster.agent("n1").stream(trial.admit, node)
        await anext(admitting)
        n2.write("key", ssh._private_key_file(ssh.key_seed("run key", "n1"), node.public_key), 0o600)

        def log_in(*words):
            options = ["-i", "key", "-oStrictHostKeyChecking=no", "-oExitOnForwardFailure=yes", "-oBatchMode=yes"]
            return n2.run("ssh", *options, n1.address, *words, check=False, timeout=30)

        assert log_in("-W", f"{node.entry}:{node.port}").stdout == "."
        assert "administratively prohibited" in log_in("-W", f"127.0.0.1:{node.port}").stderr
        assert "administratively prohibited" in log_in("-W", "127.0.0.1:22").stderr
        assert "administratively prohibited" in log_in("-W", f"{n2.address}:{node.port}").stderr
        for place in ("4000", "nowhere:4000", "NOWHERE:1"):
            assert "forwarding failed" in log_in("-N", "-R", f"{place}:127.0.0.1:22").stderr
        log_in("touch", "made")
        assert not (n1.home / "made").exists()
        await admitting.aclose()


SERVERS = """
import socket, sys
servers = [socket.create_server(place) for place in ((sys.argv[1], 5001), ("", 5002), ("127.0.0.1", 5003))]
print("listening", flush=True)
caller = servers[0].accept()[0]
with caller.makefile("rb") as incoming:
    caller.sendall(incoming.read()[::-1])
"""
CALLS = """
import errno, os, select, socket, sys
for port in (5002, 5003, 5004, 22):
    print(errno.errorcode[socket.socket().connect_ex((sys.argv[1], port))])
with socket.socket(socket.AF_INET6) as call:
    call.setblocking(False)
    while call.connect_ex((f"::ffff:{sys.argv[1]}", 5001)) in (errno.EINPROGRESS, errno.EALREADY):
        pass
    call.setblocking(True)
    call.sendall(sent := os.urandom(8 << 20))
    call.shutdown(socket.SHUT_WR)
    print(call.makefile("rb").read() == sent[::-1])
"""


async def test_the_relay_leads_only_to_listeners_on_the_runs_address_and_a_refusal_stays_one(make_lab):
    lab = make_lab(2)
    async with connected(lab, config(lab)) as cluster:
        plan = (await check(cluster)).tunnel
        async with tunnel_up(cluster, plan):
            for caller, callee in (lab.hosts, lab.hosts[::-1]):
                address = plan.node(callee.name).address
                assert callee.popen(lab.python, "-c", SERVERS, address).stdout.readline() == "listening\n"
                env = {"LD_PRELOAD": preload.LIBRARY, preload.VARIABLE: plan.node(caller.name).address}
                called = await asyncio.to_thread(caller.run, lab.python, "-c", CALLS, address, env=env)
                assert called.stdout.split() == [*["ECONNREFUSED"] * 4, "True"]


# Joining a communicator needs CUDA. Making its id does not: that starts NCCL's root, which ranks report to.
NCCL_ROOT = """
import ctypes, sys
unique = ctypes.create_string_buffer(128)
assert ctypes.CDLL(sys.argv[1]).ncclGetUniqueId(unique) == 0
print(unique.raw.hex(), flush=True)
sys.stdin.read()
"""
# The only rank of a communicator, in the words of NCCL 2.32's bootstrap. The root answers on a connection of its own.
NCCL_RANK = """
import os, socket, struct, sys
unique, own = bytes.fromhex(sys.argv[1]), os.environ["RANKDECK_TUNNEL"]
root = socket.inet_ntoa(unique[12:16]), int.from_bytes(unique[10:12], "big")
server = socket.create_server((own, 0))
server.settimeout(20)
place = struct.pack("=H", socket.AF_INET) + struct.pack("!H4s20x", server.getsockname()[1], socket.inet_aton(own))
report = struct.pack("5i", 0, 1, 0, 1, 0) + place
call = socket.create_connection(root)
call.sendall(unique[:8] + struct.pack("2i", 1, len(report)) + report)
answer, (caller, _) = server.accept()
print(root[0], caller, answer.recv(8, socket.MSG_WAITALL) == unique[:8])
"""


@pytest.mark.slow
@pytest.mark.skipif("RANKDECK_TEST_NCCL" not in os.environ, reason="RANKDECK_TEST_NCCL names no libnccl.so.2")
async def test_the_real_nccl_accepts_and_makes_a_connection_through_the_tunnel(make_lab):
    library = os.environ["RANKDECK_TEST_NCCL"]
    lab = make_lab(2, expose=[os.path.dirname(library)])
    operator_only(lab, lab["n1"])
    async with connected(lab, config(lab, "auto")) as cluster:
        plan = (await check(cluster)).tunnel
        first, second = ({"LD_PRELOAD": preload.LIBRARY, **rank_environment(node.address)} for node in plan.nodes)
        async with tunnel_up(cluster, plan):
            root = lab["n1"].popen(lab.python, "-c", NCCL_ROOT, library, env=first, stdin=subprocess.PIPE)
            unique = await asyncio.to_thread(root.stdout.readline)
            rank = await asyncio.to_thread(lab["n2"].run, lab.python, "-c", NCCL_RANK, unique, env=second)
    assert rank.stdout.split() == [plan.nodes[0].address, plan.nodes[0].address, "True"]


async def test_the_ports_column_says_via_ssh_without_logging_in(make_lab):
    lab = make_lab(2)
    shut(lab["n2"], "reject", allowed="22")
    async with connected(lab, config(lab, "auto")) as cluster:
        monitor = PortMonitor(cluster)
        await monitor._probe(["n1", "n2"], 0)
        assert [monitor.status(node).word for node in cluster.nodes] == ["via ssh"] * 2
    assert lab["n1"].address not in lab["n2"].sshd_log.read_text()


@pytest.mark.slow
def test_net_speed_and_plan_measure_through_the_tunnel(make_lab):
    lab = make_lab(2)
    operator_only(lab, lab["n2"])
    lab["n2"].rate("100mbit")
    config(lab, "auto", more='[jobs.train]\ncommand = "-m rankdeck.runner.train"\n')
    before = authorized_keys(*lab.hosts)
    shown = json.loads(lab.rankdeck("net", "--speed", "--json", check=True, timeout=240).stdout)
    assert shown["transport"] == "ssh" and shown["all_reduce"]["ranks"] == 2
    assert all(1e6 < link["bytes_per_second"] < 15e6 and link["rtt_ms"] for link in shown["links"])
    planned = json.loads(lab.rankdeck("plan", "--json", check=True, timeout=240).stdout)
    assert ["n1", "n2"] in [each["nodes"] for each in planned["sets"]]
    assert authorized_keys(*lab.hosts) == before


@pytest.mark.slow
async def test_a_dozen_nodes_get_fewer_links_than_pairs(make_lab):
    lab = make_lab(12)
    async with connected(lab, config(lab)) as cluster:
        report = await check(cluster)
    assert not report.findings and all(link.ok for link in report.links)
    assert len(report.tunnel.links) < 66 and max(len(link.via) for link in report.links) == 1
