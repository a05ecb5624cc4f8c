import ipaddress
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.agent.base import codec
from rankdeck.runner.agent.network.dial import parse_neighbours
from rankdeck.runner.agent.network.facts import Address, Route, network_facts, parse_relays, parse_routes

HEADING = "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\n"
WORDS = st.lists(st.sampled_from(["0", "-1", "FFFFFFFFF", "fe80", "x", "80", "\n", "f" * 40])).map(" ".join)


def hexadecimal(ip):
    return f"{int.from_bytes(ip.packed, sys.byteorder):08X}"


@given(st.ip_addresses(v=4), st.integers(0, 32), st.ip_addresses(v=4).filter(int), st.integers(0, 9999))
def test_an_ipv4_route_is_read_back(ip, prefix, gateway, metric):
    network = ipaddress.ip_network((ip, prefix), strict=False)
    start, via, mask = map(hexadecimal, (network[0], gateway, network.netmask))
    line = f"eth0\t{start}\t{via}\t0003\t0\t0\t{metric}\t{mask}"
    assert parse_routes(HEADING + line, "") == (Route(str(network), str(gateway), "eth0", metric),)


def test_ipv6_routes_leave_out_the_link_local_ones():
    zero = "0" * 32
    lines = [
        f"{start}{zero[4:]} 40 {zero} 00 {zero} 00000100 00000001 00000000 00000001 eth0" for start in ("fd77", "fe80")
    ]
    assert parse_routes("", "\n".join(lines)) == (Route("fd77::/64", None, "eth0", 256),)


@given(st.text() | WORDS)
def test_damaged_tables_give_only_whole_entries(text):
    assert all("/" in route.destination for route in parse_routes(text, text))
    assert set(parse_neighbours(text)) <= set(text.split())


def test_a_neighbour_has_answered_if_it_did_on_any_interface():
    rows = ["IP address HW type Flags", "10.0.0.1 0x1 0x2", "10.0.0.1 0x1 0x0", "10.0.0.2 0x1 0x0"]
    assert parse_neighbours("\n".join(rows)) == {"10.0.0.1": True, "10.0.0.2": False}


def test_only_a_busy_peer_without_a_direct_address_is_relayed():
    peers = {
        "relayed": {"TailscaleIPs": ["100.64.0.2"], "Relay": "fra", "CurAddr": "", "Active": True},
        "direct": {"TailscaleIPs": ["100.64.0.3"], "Relay": "fra", "CurAddr": "10.0.0.3:41641", "Active": True},
        "idle": {"TailscaleIPs": ["100.64.0.4"], "Relay": "fra", "CurAddr": "", "Active": False},
    }
    assert parse_relays(json.dumps({"Version": "1", "Peer": peers}).encode()) == {"100.64.0.2": "fra"}
    assert parse_relays(b'{"Peer": null}') == {}


@given(st.binary() | st.sampled_from([b'{"Peer": []}', b'{"Peer": {"a": {"Active": "yes"}}}', b"null"]))
def test_an_unreadable_status_names_no_relay(status):
    assert not parse_relays(status)


@pytest.mark.parametrize("entry", [("10.0.0.1; reboot", 24), ("fe80::1%$(id)", 64), ("10.0.0.1", 33), ("", 0)])
def test_a_node_cannot_pass_other_text_for_an_address(entry):
    with pytest.raises(codec.Malformed):
        codec.decode(Address, dict(zip(("ip", "prefix"), entry, strict=True)))


def test_this_machines_facts_survive_the_wire():
    facts = network_facts()
    assert codec.loads(type(facts), codec.dumps(facts)) == facts
    loopback = next(interface for interface in facts.interfaces if interface.name == "lo")
    assert (loopback.kind, loopback.up, str(loopback.addresses[0])) == ("loopback", True, "127.0.0.1/8")
