"""Runs whose ranks talk through SSH, on test hosts behind real firewalls and NAT."""

import json
import os
import pty
import re
import select
import signal

import pytest

from rankdeck.runner.agent.base.processes import send
from tests.lab import wait_until
from tests.runner.network.network_lab import (
    authorized_keys,
    enable_ufw,
    hide_behind,
    keep_apart,
    operator_only,
    shut,
)

from .podman import give_podman
from .project import DDP, ORDERS, Project, order, processes, ranks, temporary_files

# Ranks that talk as torch's do, and start ten times as fast: each trades a byte with rank 0 until that fails.
TALKING = f"""{ORDERS}
import socket

world, master = int(os.environ["WORLD_SIZE"]), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if RANK == 0:
    server = socket.create_server(("", master[1]))
    peers = [server.accept()[0] for _ in range(world - 1)]
else:
    while (peer := socket.socket()).connect_ex(master):
        time.sleep(0.05)
    peers = [peer]
for step in range(10**9):
    for peer in peers:
        peer.sendall(b".")
        assert peer.recv(1)
    if step == 0:
        print(f"training: restarts {{RESTARTS}}, world {{world}}")
    obey()
    time.sleep(0.05)
"""


def tunnelled(lab, script=TALKING, tunnel="auto", **settings):
    project = Project(lab, script, **({"launcher": "env"} if script is TALKING else {}), **settings)
    project.config["tunnel"] = tunnel
    project.save()
    return project


def exposed_ports(host):
    """The ports that another machine could dial, if no firewall were in the way."""
    places = [line.split()[3] for line in host.network.run("ss", "-Hltn").stdout.splitlines()]
    return {int(place.rpartition(":")[2]) for place in places if not re.match(r"(\[::ffff:)?127\.", place)}


def logins(host):
    return processes(host, "HostKeyAlias=peer")


def says(project, host, code, text):
    order(host, code)
    project.await_log(host, text)


def test_ddp_trains_with_one_port_open_and_leaves_nothing_behind(lab):
    n1, n2, n3 = lab.hosts
    shut(n1, allowed="22")
    operator_only(lab, n2)
    operator_only(lab, n3)
    n1.write(".ssh/authorized_keys", authorized_keys(n1)[0] + b"# caf\xe9, and no newline", 0o600)
    before = authorized_keys(*lab.hosts)
    settings = {"LD_PRELOAD": "libm.so.6", "GLOO_SOCKET_IFNAME": "eth0"}
    project = tunnelled(lab, DDP, env=settings)
    project.start()
    assert project.runs()[0]["transport"] == "ssh"
    assert [exposed_ports(host) for host in lab.hosts] == [{22}] * 3
    assert authorized_keys(n1)[0].endswith(before[0]) and authorized_keys(n2, n3) == before[1:]
    dial_out = f"__import__('socket').create_connection(('{lab.operator.address}', 22)).recv(4)"
    says(project, n2, f"print('outside:', {dial_out}, os.environ['LD_PRELOAD'])", "outside: b'SSH-' libm.so.6:")
    lab.rankdeck("stop", check=True)
    project.await_nothing_left()
    assert authorized_keys(*lab.hosts) == before
    assert not [path for host in lab.hosts for path in temporary_files(host) if "rankdeck" in path.name]


def test_where_the_direct_network_works_auto_changes_nothing(make_lab):
    lab = make_lab(2)
    project = tunnelled(lab)
    project.start()
    assert project.runs()[0]["transport"] == "direct"
    says(project, lab["n2"], "print('tunnel:', os.environ.get('RANKDECK_TUNNEL'))", "tunnel: None")
    assert not [host for host in lab.hosts for peer in lab.hosts if f"from {peer.address}" in host.sshd_log.read_text()]


def on_a_terminal(lab, *argv, answer):
    """Run a command, answer its one question, and return all that it printed."""
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", lab._command, *argv]
    process = lab.operator.popen(*command, cwd="/home/ops/project", stdin=theirs, stdout=theirs, stderr=theirs)
    shown = b""
    while process.poll() is None or select.select([ours], [], [], 0)[0]:
        if select.select([ours], [], [], 0.1)[0]:
            shown += os.read(ours, 65536)
        if answer and b"[y/N/never]" in shown:
            os.write(ours, f"{answer}\n".encode())
            answer = None
    os.close(ours)
    os.close(theirs)
    assert answer is None, shown
    return process.returncode, shown.decode()


@pytest.mark.slow
def test_run_prints_the_line_without_a_terminal_and_asks_with_one(make_lab):
    lab = make_lab(2)
    enable_ufw(lab["n2"])
    project = Project(lab, TALKING, launcher="env")
    config, keys = project.folder / "cluster.toml", authorized_keys(*lab.hosts)
    written = config.read_text()
    refused = lab.rankdeck("run")
    assert refused.returncode == 1 and re.search(r'(?s)tunnel = "auto".*ufw prepend allow', refused.stderr)
    assert (config.read_text(), authorized_keys(*lab.hosts)) == (written, keys)
    status, shown = on_a_terminal(lab, "run", "--detach", answer="y")
    assert status == 0 and "a key made for the run" in shown and "via ssh" in shown
    assert config.read_text() == f'tunnel = "auto"\n\n{written}'
    project.await_training()


@pytest.mark.slow
def test_init_and_doctor_ask_too_and_never_keeps_the_refusal(make_lab):
    lab = make_lab(2)
    shut(lab["n2"], allowed="22")
    config = lab.project({"train.py": ""}) / "cluster.toml"
    assert on_a_terminal(lab, "init", "n1", "n2", "--python", lab.python, answer="n")[0] == 1
    undecided = config.read_text()
    assert "tunnel" not in undecided
    status, shown = on_a_terminal(lab, "doctor", answer="yes")
    assert status == 0 and "work via ssh" in shown and "2 ranks summed a tensor on Gloo" in shown
    lab.project({"cluster.toml": undecided})
    assert on_a_terminal(lab, "doctor", answer="never")[0] == 1
    refused = lab.rankdeck("run")
    assert refused.returncode == 1 and "ephemeral-ports-blocked" in refused.stderr and "tunnel" not in refused.stderr


def test_the_operators_machine_needs_no_sshd_and_a_node_may_be_on_a_forwarded_port(make_lab):
    lab = make_lab(2)
    hide_behind(lab, lab["n1"], router=lab["n2"], network="172.20.0")
    lab.operator.root("sh", "-c", "kill $(cat /run/sshd.pid)")
    before = authorized_keys(lab.operator)
    project = tunnelled(lab, nodes={"n1": {}, "op": {"local": True}})
    project.start()
    assert ["2222" in login.info["cmdline"] for login in logins(lab.operator)] == [True, True]
    assert authorized_keys(lab.operator) == before


@pytest.mark.slow
def test_two_nodes_behind_nat_with_one_private_address_train_through_a_third(make_lab):
    lab = make_lab(5)
    for hidden, router in ((lab["n2"], lab["n4"]), (lab["n3"], lab["n5"])):
        hide_behind(lab, hidden, router, "172.20.0")
        only_operator = f"iif eth0 tcp dport 2222 ip saddr != {lab.operator.address} drop"
        router.network.run("nft", f"insert rule ip nat inward {only_operator}")
    project = tunnelled(lab, DDP, nodes={"n2": {}, "n3": {}, "n1": {}})
    links = json.loads(lab.rankdeck("net", "--json", check=True).stdout)["links"]
    assert {(link["from"], link["to"]) for link in links if link["via"] == ["n1"]} == {("n2", "n3"), ("n3", "n2")}
    project.start()


@pytest.mark.slow
def test_a_killed_ssh_or_relay_costs_one_attempt(make_lab):
    lab = make_lab(2)
    operator_only(lab, lab["n2"])
    project = tunnelled(lab, restarts=2)
    project.start()
    send(logins(lab["n2"]), signal.SIGKILL)
    project.await_training(2)
    (relay,) = processes(lab["n1"], "tunnel.relay import main")
    relay.kill()
    project.await_training(3)
    incidents = [each for host in lab.hosts for each in project.record(host)["incidents"] if each["kind"] == "lost"]
    assert {each["attempt"] for each in incidents} == {1, 2}
    assert all("ssh connection" in each["text"] and not each["fatal"] for each in incidents)


@pytest.mark.slow
def test_ranks_that_lose_their_peers_to_a_killed_ssh_are_not_blamed(make_lab):
    lab = make_lab(2)
    operator_only(lab, lab["n2"])
    project = tunnelled(lab, DDP)
    project.start()
    send(logins(lab["n2"]), signal.SIGKILL)
    cause, *others = project.await_state("failed")["findings"]
    assert "the ssh connection between" in cause["summary"] and [found["id"] for found in others] == ["peer-lost"]


@pytest.mark.slow
def test_a_short_cut_loses_nothing_and_a_long_one_leaves_the_others_training(lab):
    n1, _, n3 = lab.hosts
    operator_only(lab, n3)
    project = tunnelled(lab, restarts=3, min_nodes=2, node_timeout=25)
    project.start()
    n3.cut()
    wait_until(lambda: [each["id"] for each in project.record(n3)["notices"]] == ["tunnel-down"])
    n3.mend()
    project.await_record(n1, hears=["n2", "n3"])
    says(project, n3, "print('still attempt', RESTARTS + 1)", "still attempt 1")
    project.await_record(n3, notices=[])
    n3.cut()
    project.await_log(n1, "restarts 1, world 2")
    project.await_record(n3, phase="cut-off")
    n3.mend()
    project.await_record(n3, hears=["n1", "n2"])
    lab.rankdeck("stop", check=True)
    project.await_nothing_left()


@pytest.mark.slow
def test_when_the_relaying_node_is_lost_another_takes_over(make_lab):
    lab = make_lab(4)
    n1, n2, n3, n4 = lab.hosts
    keep_apart(lab, (n1, n2))
    project = tunnelled(lab, restarts=2, min_nodes=3, node_timeout=10)
    project.start()

    def carried(host):
        (relay,) = processes(host, "tunnel.relay import main")
        return relay.num_threads()

    relaying, spare = sorted((n3, n4), key=carried, reverse=True)
    assert carried(relaying) > carried(spare)
    relaying.power_off()
    project.await_log(n2, "world 3")


@pytest.mark.slow
def test_without_their_only_relay_the_others_end_and_its_key_goes_at_the_next_contact(lab):
    n1, n2, n3 = lab.hosts
    operator_only(lab, n2)
    operator_only(lab, n3)
    before = authorized_keys(n1)
    project = tunnelled(lab, node_timeout=8)
    project.start()
    n1.power_off()
    project.await_nothing_left([n2, n3])
    assert project.record(n2)["outcome"] == "failed"
    n1.power_on()
    assert authorized_keys(n1) != before
    project.await_state("failed")
    assert authorized_keys(n1) == before


def test_a_killed_keeper_is_known_dead_at_once_and_its_key_is_gone(lab):
    n1, n2, n3 = lab.hosts
    operator_only(lab, n1)
    operator_only(lab, n2)
    before = authorized_keys(n3)
    project = tunnelled(lab, nodes={"n3": {}, "n1": {}, "n2": {}}, restarts=1, min_nodes=2, node_timeout=3600)
    project.start()

    def kill_keeper(host):
        (keeper,) = [each for each in processes(host, "keeper.main import main") if "-c" in each.info["cmdline"]]
        keeper.kill()

    kill_keeper(n2)
    project.await_log(n1, "world 2")
    kill_keeper(n3)
    project.await_nothing_left()
    assert authorized_keys(n3) == before


@pytest.mark.slow
def test_a_restart_and_a_second_job_have_tunnels_of_their_own(make_lab):
    lab = make_lab(2)
    before = authorized_keys(*lab.hosts)
    project = tunnelled(lab, tunnel="always")
    project.config["jobs"]["other"] = project.config["jobs"]["train"]
    project.save()
    project.start("train")
    project.start("other")
    lab.rankdeck("restart", "train", check=True)
    project.await_training(2)
    assert [len(ranks(host)) for host in lab.hosts] == [2, 2]
    for job in ("other", "train"):
        lab.rankdeck("stop", job, check=True)
    project.await_nothing_left()
    assert authorized_keys(*lab.hosts) == before


@pytest.mark.slow
def test_containers_train_through_the_tunnel(make_lab):
    lab = make_lab(2)
    for host in lab.hosts:
        give_podman(lab, host)
    operator_only(lab, lab["n2"])
    project = tunnelled(lab, DDP.replace("~/order", "order"), container="localhost/trainer")
    checked = lab.rankdeck("doctor", timeout=240).stdout
    assert "work via ssh" in checked and "summed a tensor" in checked and "containers: they start" in checked
    project.start()
    assert [exposed_ports(host) for host in lab.hosts] == [{22}] * 2


@pytest.mark.slow
def test_always_keeps_the_store_of_one_machine_off_the_lan_under_the_env_launcher(make_lab):
    lab = make_lab(1)
    own_port = DDP.replace('"gloo"', '"gloo", f"tcp://{os.environ[\'MASTER_ADDR\']}:23456", rank=RANK, world_size=2')
    project = tunnelled(lab, own_port, "always", nodes={"n1": {}, "twin": {"host": "n1"}}, launcher="env")
    lab.rankdeck("run", "--detach", check=True)
    project.await_training(hosts=lab.hosts)
    assert exposed_ports(lab["n1"]) == {22} and not logins(lab["n1"])


def test_mpirun_is_refused(make_lab):
    lab = make_lab(2)
    tunnelled(lab, DDP, "always", launcher="mpirun")
    assert "cannot carry mpirun" in lab.rankdeck("run", "--dry-run").stderr
