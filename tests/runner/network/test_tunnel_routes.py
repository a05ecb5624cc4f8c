"""Choosing a tunnel's links and routes, on made-up clusters."""

import ipaddress
import itertools
import random

from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.agent.model.tunnel_plan import TunnelLink, routes_from
from rankdeck.runner.agent.network.facts import Address, Interface, NetworkFacts
from rankdeck.runner.agent.tunnel.trial import TunnelFacts
from rankdeck.runner.network import tunnel_routes
from rankdeck.runner.network.addresses import Host
from rankdeck.runner.network.tunnel_routes import TunnelHost

NAMES = [f"n{number}" for number in range(7)]
LOGINS = st.lists(st.permutations(NAMES).map(lambda order: TunnelLink(*order[:2], "192.0.2.1", 22)), max_size=14)


def host(name, ip, reached=None, sshd_port=22, taken=(), has_client=True, is_operator=False):
    network = NetworkFacts((Interface("eth0", "cable", (Address(ip, 24),)),))
    facts = TunnelFacts(network, "ann", has_client, tuple(taken), sshd_port, ())
    return TunnelHost(Host(name, name, network), facts, reached, sshd_port, ("ssh-ed25519 AAAA",), is_operator)


def distances(links):
    """Floyd and Warshall's way, to check the product's against."""
    joined = {link.ends for link in links}
    far = {(a, b): 0 if a == b else 1 if {a, b} in joined else 99 for a in NAMES for b in NAMES}
    for middle, a, b in itertools.product(NAMES, repeat=3):
        far[a, b] = min(far[a, b], far[a, middle] + far[middle, b])
    return far


@given(LOGINS, st.data())
def test_every_pair_that_logins_could_join_gets_a_shortest_route_over_links_that_are_up(logins, data):
    links = tunnel_routes.choose_links(logins)
    assert set(links) <= set(logins) and len(links) == len({login.ends for login in logins})
    down = {link.ends for link in links if data.draw(st.booleans())}
    far = distances([login for login in logins if login.ends not in down])
    for source in NAMES:
        routes = routes_from(source, links, down)
        assert {node: len(route) for node, route in routes.items()} == {
            node: far[source, node] for node in NAMES if far[source, node] < 99
        }
        for target, route in routes.items():
            assert (source, *route)[-1] == target
            assert all(far[step] == 1 for step in itertools.pairwise((source, *route)))


@given(LOGINS)
def test_groups_split_the_nodes_exactly_where_there_is_no_route(logins):
    far = distances(logins)
    assert sorted(itertools.chain(*tunnel_routes.groups(NAMES, logins))) == NAMES
    assert tunnel_routes.pairs_apart(NAMES, logins) == [p for p in itertools.combinations(NAMES, 2) if far[p] == 99]


def test_a_step_within_one_machine_costs_nothing():
    over_ssh = [TunnelLink(*ends, "192.0.2.1", 22) for ends in ("ax", "xz", "cz")]
    assert routes_from("a", [*over_ssh, TunnelLink("a", "b"), TunnelLink("b", "c")])["z"] == ("b", "c", "z")


@given(st.integers(2, 100), st.data())
def test_a_cluster_of_any_size_has_few_links_a_whole_ring_and_survives_the_loss_of_a_node(count, data):
    names = [str(number) for number in range(count)]
    links = [TunnelLink(*pair, "192.0.2.1", 22) for pair in tunnel_routes.wanted_pairs(names)]
    assert {frozenset(pair) for pair in itertools.pairwise([*names, "0"])} <= {link.ends for link in links}
    assert max(sum(name in link.ends for link in links) for name in names) <= 14
    lost = data.draw(st.sampled_from(names))
    left = [name for name in names if name != lost]
    assert tunnel_routes.groups(left, [link for link in links if lost not in link.ends]) == [left]


@given(st.integers(1, 64), st.sets(st.integers(10000, 23000), max_size=50), st.integers())
def test_nodes_get_free_ports_and_addresses_in_one_block_of_loopback(count, taken, seed):
    nodes = tunnel_routes.place_nodes(
        [host(str(n), "192.0.2.1", taken=taken) for n in range(count)], random.Random(seed)
    )
    assert len({node.port for node in nodes} - taken) == len({node.address for node in nodes}) == count
    (block,) = {ipaddress.ip_interface(f"{node.address}/22").network for node in nodes}
    assert block.is_loopback and ipaddress.ip_address("127.0.0.1") not in block


def test_where_a_login_is_tried():
    def places(client, server):
        return [
            (link.ip, link.port) for link in tunnel_routes.logins_to_try(client, server, [client.host, server.host])
        ]

    box, rented = host("box", "192.0.2.1"), host("rented", "172.17.0.2", reached=("198.51.100.7", 40022))
    assert places(box, rented) == [("198.51.100.7", 40022), ("172.17.0.2", 22)]
    assert places(host("twin", "172.17.0.2"), rented) == [("198.51.100.7", 40022)]
    guest = host("guest", "172.20.0.2", reached=("127.0.0.1", 2222))
    assert places(box, guest) == [("172.20.0.2", 22)]
    assert ("127.0.0.1", 2222) in places(host("desk", "192.0.2.2", is_operator=True), guest)
    assert not places(box, host("bare", "192.0.2.3", sshd_port=None))
    assert not places(host("bare", "192.0.2.3", has_client=False), box)
