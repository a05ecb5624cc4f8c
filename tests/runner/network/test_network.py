"""Each network fault, made on real hosts."""

import asyncio

import pytest

from rankdeck.runner.agent.network import listener
from rankdeck.runner.network.check import check_network
from rankdeck.runner.network.probing import Probing
from rankdeck.runner.network.survey import survey
from tests.lab import wait_until
from tests.runner.network.network_lab import (
    FIREWALLD_REJECT,
    RESET,
    check,
    configure,
    connected,
    dead_end,
    failing,
    faults,
    hide_behind,
    ip,
    ipv6_only,
    listening_ports,
    move,
    narrow,
    paste,
    plug,
    shut,
    shut_port,
)

slow = pytest.mark.slow
HOLD_PORT = "import socket, time; s = socket.create_server(('', 29500)); print(flush=True); time.sleep(600)"


def lan_routes(lab):
    return {host.name: (host.address, "eth0") for host in lab.hosts}


async def test_a_healthy_cluster_with_dead_addresses_is_quiet_and_left_as_found(lab):
    for number, host in enumerate(lab.hosts, 1):
        dead_end(host, "docker0", "172.17.0.1/16")
        dead_end(host, "tun0", f"10.8.0.{number}/24")
        dead_end(host, "eth1", f"10.9.0.{number}/24")
    async with connected(lab) as cluster:
        logins = [host.sshd_log.read_text() for host in lab.hosts]
        report = await check_network(cluster, ["n1", "n2", "n3"], None, thorough=True)
        assert listening_ports(lab["n1"]) == {22}
        assert [host.sshd_log.read_text() for host in lab.hosts] == logins
    assert (report.routes, report.findings, failing(report)) == (lan_routes(lab), [], {})
    assert len(report.links) == 6
    assert all(link.rtt_ms > 0 and link.ephemeral.large and link.rendezvous for link in report.links)


@pytest.mark.parametrize(("network", "prefix"), [("10.78.0", 24), ("169.254.7", 16)], ids=["routed", "link-local"])
async def test_a_cable_is_preferred_to_the_wifi_that_ssh_uses(lab, network, prefix):
    for number, host in enumerate(lab.hosts, 1):
        ip(host, "link set eth0 down", "link set eth0 name wlan0", "link set wlan0 up")
        plug(lab, host, "enp3s0", f"{network}.{number}/{prefix}", "br1")
    async with connected(lab) as cluster:
        wired = await check_network(cluster, ["n1", "n2", "n3"], None, thorough=False)
        assert wired.routes == {f"n{number}": (f"{network}.{number}", "enp3s0") for number in (1, 2, 3)}
        ip(lab["n3"], "link del enp3s0")
        wireless = await check_network(cluster, ["n1", "n2", "n3"], None, thorough=False)
    assert wireless.routes == {host.name: (host.address, "wlan0") for host in lab.hosts}
    assert wired.findings == wireless.findings == []


@slow
async def test_a_vpn_is_used_where_the_lan_is_shut(lab):
    for number, host in enumerate(lab.hosts, 1):
        plug(lab, host, "wg0", f"10.8.0.{number}/24", "br1")
    shut(lab["n2"], f"iifname eth0 {RESET}")
    report = await check(lab)
    assert report.routes["n2"] == ("10.8.0.2", "wg0")
    assert (failing(report), faults(report)) == ({}, [("slow-link", "n2", "warning")])
    paste(lab["n2"], report.findings[0].fix)
    assert (await check(lab)).routes == lan_routes(lab)


@pytest.mark.parametrize(
    ("verdict", "word"),
    [("drop", "filtered"), (FIREWALLD_REJECT, "refused"), pytest.param(RESET, "refused", marks=slow)],
)
async def test_a_firewall_on_one_node_is_one_finding(lab, verdict, word):
    shut(lab["n2"], verdict)
    report = await check(lab)
    assert faults(report) == [("ephemeral-ports-blocked", "n2", "error")]
    assert failing(report) == {("n1", "n2"): word, ("n3", "n2"): word}
    assert report.routes == lan_routes(lab)
    assert "10.77.0.11, 10.77.0.13" in report.findings[0].fix


@pytest.mark.parametrize("opened", ["20000-40000", pytest.param("29500, 40000-65535", marks=slow)])
async def test_a_firewall_that_opens_part_of_the_ephemeral_range_is_always_found(make_lab, opened):
    lab = make_lab(2)
    shut(lab["n2"], RESET, allowed=f"22, {opened}")
    async with connected(lab) as cluster:
        for _ in range(10):
            report = await check_network(cluster, ["n1", "n2"], None, thorough=False)
            assert faults(report) == [("ephemeral-ports-blocked", "n2", "error")]


@slow
async def test_a_launch_does_not_wait_for_a_dead_faster_link(lab):
    for number, host in enumerate(lab.hosts, 1):
        ip(host, "link set eth0 down", "link set eth0 name wlan0", "link set wlan0 up")
        dead_end(host, "eth1", f"10.9.0.{number}/24")
    report = await check(lab)
    assert (report.routes, report.findings) == ({host.name: (host.address, "wlan0") for host in lab.hosts}, [])
    assert ("n1", "10.9.0.1") not in report.survey.tried


@slow
async def test_rejects_are_still_rejects_once_icmp_is_rate_limited(make_lab):
    lab = make_lab(2)
    shut(lab["n2"], FIREWALLD_REJECT, allowed="22")
    async with connected(lab) as cluster:
        for _ in range(9):
            report = await check_network(cluster, ["n1", "n2"], None, thorough=False)
            assert faults(report) == [("ephemeral-ports-blocked", "n2", "error")]


async def test_an_outbound_firewall_is_blamed_on_the_caller(lab):
    shut(lab["n3"], RESET, hook="output")
    async with connected(lab) as cluster:
        report = await check_network(cluster, ["n1", "n2", "n3"], None, thorough=False)
        assert faults(report) == [("ephemeral-ports-blocked", "n3", "error")]
        paste(lab["n3"], report.findings[0].fix)
        assert (await check_network(cluster, ["n1", "n2", "n3"], None, thorough=False)).findings == []


async def test_a_shut_rendezvous_port_is_an_error_only_on_the_first_node(lab):
    shut_port(lab["n1"], 29500)
    async with connected(lab) as cluster:
        first = await check_network(cluster, ["n1", "n2", "n3"], None, thorough=False)
        later = await check_network(cluster, ["n2", "n1", "n3"], None, thorough=True, sample_speed=False)
        launch = await check_network(cluster, ["n2", "n1", "n3"], None, thorough=False)
        other_port = await check_network(cluster, ["n1", "n2", "n3"], 12345, thorough=False)
    assert faults(first) == [("rendezvous-port-blocked", "n1", "error")]
    assert faults(later) == [("rendezvous-port-blocked", "n1", "warning")]
    assert launch.findings == other_port.findings == []


async def test_a_taken_port_is_a_fault_only_where_the_job_fixes_it(make_lab):
    lab = make_lab(2)
    lab["n1"].popen("python3", "-c", HOLD_PORT).stdout.readline()
    async with connected(lab) as cluster:
        for nodes in (["n1", "n2"], ["n1"]):
            taken = await check_network(cluster, nodes, 29500, thorough=False)
            assert faults(taken) == [("port-in-use", "n1", "error")]
            assert "python3 (pid" in taken.findings[0].summary
        restart = await check_network(cluster, ["n1", "n2"], 29500, thorough=False, restarting=True)
        free = await check_network(cluster, ["n1", "n2"], None, thorough=False)
        both = await asyncio.gather(*(check_network(cluster, ["n1", "n2"], 29600, thorough=False) for _ in "ab"))
    assert [report.findings for report in (restart, free, *both)] == [[]] * 4
    queued = lab["n1"].network.run("ss", "-Hltn", "sport = :29500").stdout.split()[1]
    assert queued == "0", "the holder's port was dialled"


async def test_an_mtu_black_hole_is_found_and_its_fix_works(lab):
    narrow(lab, lab["n2"])
    async with connected(lab) as cluster:
        report = await check_network(cluster, ["n1", "n2", "n3"], None, thorough=False)
        assert faults(report) == [("mtu-blackhole", "n2", "error")]
        assert set(failing(report).values()) == {"MTU"}
        paste(lab["n2"], report.findings[0].fix)
        assert (await check_network(cluster, ["n1", "n2", "n3"], None, thorough=False)).findings == []


async def test_a_slow_link_is_blamed_on_its_node(lab):
    lab["n3"].rate("100mbit")
    assert faults(await check(lab, thorough=True)) == [("slow-link", "n3", "warning")]


async def test_two_cards_in_one_subnet(make_lab):
    lab = make_lab(2)
    plug(lab, lab["n2"], "wlan0", "10.77.0.112/24")
    ip(lab["n2"], "route add 10.77.0.11 dev wlan0 src 10.77.0.112")
    report = await check(lab)
    assert faults(report) == [("two-nics-same-subnet", "n2", "warning")]
    assert report.routes == lan_routes(lab)
    assert "leaves by wlan0" in report.findings[0].summary


@pytest.mark.parametrize(
    ("apart", "blamed"),
    [([("n1", "n3"), ("n2", "n3")], "n3"), pytest.param([("n1", "n2"), ("n1", "n3"), ("n2", "n3")], None, marks=slow)],
)
async def test_client_isolation(lab, apart, blamed):
    rules = "".join(f"iifname to-{x} oifname to-{y} drop; " for a, b in apart for x, y in ((a, b), (b, a)))
    lab.switch("nft", f"table bridge ap {{ chain c {{ type filter hook forward priority 0; {rules} }}; }}")
    report = await check(lab)
    assert faults(report) == [("wifi-client-isolation", blamed, "error")]
    assert set(failing(report).values()) == {"no route"}


async def test_a_node_on_another_network(lab):
    ip(lab.operator, "address add 10.79.0.2/24 dev eth0")
    ip(lab["n3"], "address flush dev eth0", "address add 10.79.0.13/24 dev eth0")
    move(lab, lab["n3"], "10.79.0.13")
    report = await check(lab)
    assert faults(report) == [("no-common-network", "n3", "error")]
    assert report.routes["n3"] == ("10.79.0.13", "eth0")


async def test_an_ipv6_only_node_among_ipv4_ones(lab):
    ipv6_only(lab, [lab["n3"]])
    assert faults(await check(lab)) == [("ip-family-mismatch", "n3", "error")]


@slow
async def test_gloo_takes_the_first_address_of_an_interface(lab):
    ip(lab["n2"], "address flush dev eth0", "address add 10.99.0.1/24 dev eth0", "address add 10.77.0.12/24 dev eth0")
    report = await check(lab)
    assert faults(report) == [("wrong-interface", "n2", "error")]
    paste(lab["n2"], report.findings[0].fix)
    assert (await check(lab)).findings == []


async def test_wrong_keys_are_named_and_a_working_address_is_offered(make_lab):
    lab = make_lab(4)
    dead_end(lab["n3"], "eth1", "10.9.0.3/24")
    keys = {"n1": 'address = "10.77.0.99"', "n2": 'interface = "Ethernet"', "n3": 'interface = "eth1"'}
    report = await check(lab, n4='address = "10.77.0.14"\ninterface = "eth0"', **keys)
    assert faults(report) == [
        ("master-addr-wrong", "n1", "error"),
        ("ifname-not-found", "n2", "error"),
        ("wrong-interface", "n3", "error"),
    ]
    assert "10.77.0.11 on eth0" in report.findings[0].fix
    assert report.routes == lan_routes(lab) | {"n3": ("10.9.0.3", "eth1")}


@pytest.mark.parametrize(
    ("network", "wsl", "kind"), [("172.17.0", (), "docker-bridge-network"), ("172.28.0", ("n3",), "wsl-nat")]
)
async def test_a_node_behind_nat(lab, network, wsl, kind):
    hide_behind(lab, lab["n3"], lab["n2"], network)
    assert faults(await check(lab, nodes=["n1", "n3"], wsl=wsl)) == [(kind, "n3", "error")]


@slow
async def test_two_containers_with_one_address_do_not_reach_themselves(make_lab):
    lab = make_lab(4)
    hide_behind(lab, lab["n1"], lab["n3"], "172.17.0")
    hide_behind(lab, lab["n2"], lab["n4"], "172.17.0")
    report = await check(lab, nodes=["n1", "n2"])
    assert faults(report) == [("docker-bridge-network", node, "error") for node in ("n1", "n2")]
    assert set(failing(report).values()) == {"wrong host"}


async def test_a_shut_wsl_node_gets_the_hyperv_rule(make_lab):
    lab = make_lab(2)
    shut(lab["n2"], RESET, allowed="22")
    report = await check(lab, wsl=["n2"])
    assert faults(report) == [("hyperv-firewall", "n2", "error")]
    assert "-RemoteAddresses '10.77.0.11'" in report.findings[0].fix


async def test_nodes_of_one_machine_use_loopback_unless_another_joins(make_lab):
    lab = make_lab(2)
    config = configure(lab, '[nodes.twin]\nhost = "n2"\n')
    shut(lab["n2"], RESET)
    async with connected(lab, config) as cluster:
        alone = await check_network(cluster, ["n2", "twin"], None, thorough=True)
        joined = await check_network(cluster, ["n2", "twin", "n1"], 29500, thorough=False)
    assert (alone.routes, alone.findings) == (dict.fromkeys(["n2", "twin"], ("127.0.0.1", "lo")), [])
    assert joined.routes["twin"] == ("10.77.0.12", "eth0")
    assert faults(joined) == [("ephemeral-ports-blocked", "n2", "error")]


@slow
async def test_a_node_lost_during_the_check_is_named_and_no_other_is_blamed(lab):
    shut(lab["n3"])
    async with connected(lab) as cluster:
        checking = asyncio.ensure_future(check_network(cluster, ["n1", "n2", "n3"], None, thorough=False))
        await asyncio.to_thread(wait_until, lambda: "SYN-SENT" in lab["n1"].network.run("ss", "-tn").stdout)
        cluster.agent("n1").close()
        report = await checking
    assert faults(report) == [("node-unreachable", "n1", "error"), ("ephemeral-ports-blocked", "n3", "error")]
    assert set(report.routes) == {"n1", "n2", "n3"}


async def test_a_listener_that_ends_early_is_not_taken_for_a_firewall(make_lab):
    async with connected(make_lab(2)) as cluster, Probing(cluster, ["n1", "n2"]) as probing:
        await cluster.agent("n2").call(listener.release, probing.target("n2", "").token)
        seen = await survey(probing, hurry=True)
    assert (list(probing.failed), list(seen.hosts), seen.links) == (["n2"], ["n1"], [])


@slow
async def test_a_cancelled_check_leaves_no_listener(lab):
    shut(lab["n3"])
    async with connected(lab) as cluster:
        checking = asyncio.ensure_future(check_network(cluster, ["n1", "n2", "n3"], None, thorough=False))
        await asyncio.to_thread(wait_until, lambda: 29500 in listening_ports(lab["n1"]))
        checking.cancel()
        await asyncio.to_thread(wait_until, lambda: all(listening_ports(host) == {22} for host in lab.hosts))
