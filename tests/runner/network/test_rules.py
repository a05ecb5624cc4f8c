"""What no test host can show: Windows, Tailscale, firewalld and link speeds. The facts are model-written."""

import dataclasses
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.agent.machine.windows import HyperVRule, WindowsFacts
from rankdeck.runner.agent.network.dial import Probe
from rankdeck.runner.agent.network.facts import Address, Interface, NetworkFacts
from rankdeck.runner.agent.network.listener import Listening
from rankdeck.runner.explain.catalogue import CAUSES
from rankdeck.runner.network.addresses import Host, candidates
from rankdeck.runner.network.links import LinkSurvey, PairLink
from rankdeck.runner.network.rules import paths
from rankdeck.runner.network.rules.firewall_rules import training_ports
from rankdeck.runner.network.rules.judge import judge
from rankdeck.runner.network.survey import choose

FILTERED = {"outcome": "filtered", "neighbour": True}


def card(name, address, kind="cable", **more):
    ip, prefix = address.split("/")
    return Interface(name, kind, (Address(ip, int(prefix)),), **more)


def host(name, *cards, facts=None, **more):
    more.setdefault("reached_at", cards[0].addresses[0].ip)
    return Host(name, name, NetworkFacts(cards, **facts or {}), **more)


def lan(name, **more):
    return host(name, card("eth0", f"192.168.1.{ord(name) - 96}/24"), **more)


def surveyed(hosts, failing=None):
    """`failing` maps pairs such as "ab" to the fields of their probe."""
    chosen = {each.name: candidates(each, hosts)[0] for each in hosts}

    def link(source, target):
        fields = {"outcome": "open", "origin": chosen[source].ip, **(failing or {}).get(source + target, {})}
        return PairLink(source, target, chosen[target].ip, Probe(port=60998, **fields))

    tried = {(b, chosen[b].ip): tuple(link(a, b) for a in chosen if a != b) for b in chosen}
    listening = {each.name: Listening(each.facts, (60998, 32768)) for each in hosts}
    return LinkSurvey({each.name: each for each in hosts}, listening, chosen, tried)


def only(findings):
    (finding,) = findings
    return finding


@pytest.mark.parametrize(
    ("windows", "kind", "fix"),
    [
        (
            WindowsFacts("mirrored", hyperv_inbound="Block"),
            "hyperv-firewall",
            "-LocalPort '1024-65535'",
        ),
        (
            WindowsFacts("mirrored", hyperv_inbound="Block", firewall_products=("Norton",)),
            "hyperv-firewall",
            "In Norton",
        ),
        (
            WindowsFacts("mirrored", hyperv_inbound="Allow", firewall_products=("Norton",)),
            "antivirus-firewall",
            "192.168.1.1",
        ),
        (
            WindowsFacts(
                "mirrored",
                firewall_products=("ESET",),
                hyperv_rules=(HyperVRule("r", "Allow", "TCP", "Any", "192.168.1.1"),),
            ),
            "antivirus-firewall",
            "In ESET",
        ),
        (WindowsFacts("nat", build=22631), "wsl-nat", "networkingMode=mirrored"),
        (WindowsFacts("nat", build=19045), "wsl-nat", "Windows 11 22H2"),
    ],
)
def test_a_wsl_node_that_nobody_reaches(windows, kind, fix):
    survey = surveyed([lan("a"), lan("b", wsl=True, facts={"ephemeral": (44620, 48715)})], {"ab": FILTERED})
    finding = only(judge(survey, None, {"b": windows}, True))
    assert (finding.id, finding.node, finding.severity) == (kind, "b", "error")
    assert fix in finding.fix


def test_firewalld_gets_a_rich_rule_for_each_peer_and_range():
    survey = surveyed([lan("a"), lan("b", facts={"firewall": "firewalld"})], {"ab": {"outcome": "refused"}})
    fix = only(judge(survey, 1234, {}, True)).fix
    *rules, reload = filter(None, (shlex.split(line, comments=True) for line in fix.splitlines()))
    assert [words[-1].split(" family=ipv4 ")[1] for words in rules] == [
        f"source address=192.168.1.1 port port={span} protocol=tcp accept"
        for span in ("1234", "29500-29699", "32768-60999")
    ]
    assert reload == ["sudo", "firewall-cmd", "--reload"]


def test_a_new_node_is_not_blamed_for_its_peers_older_rules():
    hosts = [lan("a", facts={"firewall": "ufw"}), lan("b", facts={"firewall": "ufw"}), lan("c")]
    findings = list(judge(surveyed(hosts, {"ca": FILTERED, "cb": FILTERED}), None, {}, True))
    assert [finding.node for finding in findings] == ["a", "b"]
    assert all("from 192.168.1.3 " in finding.fix and finding.fix.count("sudo") == 1 for finding in findings)


def test_a_cloud_machine_with_a_public_address_is_not_behind_nat():
    survey = surveyed([lan("a"), lan("b", reached_at="203.0.113.7")], {"ab": FILTERED})
    assert only(judge(survey, None, {}, True)).id == "ephemeral-ports-blocked"


def tailnet(name, **more):
    number = ord(name)
    return host(
        name,
        card("tailscale0", f"100.70.0.{number}/32", "tunnel", mtu=1280),
        card("eth0", f"10.{number}.0.2/24", **more),
    )


def test_the_relayed_node_is_named():
    relays = {
        "a": {"100.70.0.99": "fra"},
        "b": {"100.70.0.99": "fra"},
        "c": {"100.70.0.97": "ams", "100.70.0.200": "nyc"},
    }
    finding = only(paths.relayed(surveyed([tailnet(name) for name in "abc"]), relays))
    assert (finding.id, finding.node, finding.severity) == ("tailscale-relay", "c", "warning")


def test_a_tunnel_in_a_narrow_wsl_device_gets_room():
    survey = surveyed([tailnet("a"), tailnet("b", mtu=1280)], {"ab": {"large": False}, "ba": {"large": False}})
    assert (
        "# On b, make room for the tunnel:\nsudo ip link set dev eth0 mtu 1500"
        in only(judge(survey, None, {}, True)).fix
    )


def test_fast_ethernet_and_wifi_are_mentioned_without_a_measurement():
    hosts = [
        lan("a"),
        host("b", card("eth0", "192.168.1.2/24", speed=100)),
        host("c", card("wlan0", "192.168.1.3/24", "wifi")),
    ]
    assert [(f.node, f.severity) for f in paths.slow_links(surveyed(hosts), [])] == [("b", "warning"), ("c", "info")]


def test_the_fastest_network_that_all_share_comes_first():
    def machine(number, *more):
        return host(
            f"n{number}",
            card("tailscale0", f"100.70.0.{number}/32", "tunnel"),
            card("docker0", "172.17.0.1/16", "virtual"),
            card("wlan0", f"192.168.1.{number}/24", "wifi"),
            card("eth0", f"10.1.0.{number}/24", speed=1000),
            card("eth1", f"10.2.0.{number}/24", speed=2500),
            card("eth2", f"10.3.0.{number}/24", speed=10000, up=False),
            *more,
        )

    hosts = [*(machine(number, card("eth3", f"10.4.0.{number}/24", speed=40000)) for number in (1, 2)), machine(3)]
    assert [each.interface.name for each in candidates(hosts[0], hosts)] == [
        "eth1",
        "eth0",
        "wlan0",
        "tailscale0",
        "eth3",
    ]


def test_a_host_meets_its_guest_on_the_virtual_bridge():
    owner = host("a", card("eth0", "10.1.0.1/24"), card("virbr0", "192.168.122.1/24", "virtual"), reached_at=None)
    assert candidates(owner, [owner, host("b", card("eth0", "192.168.122.9/24"))])[0].ip == "192.168.122.1"


def test_one_ip_family_is_chosen_for_all():
    both = host("a", card("eth0", "10.1.0.1/24"), card("wg0", "fd00::1/64", "tunnel"))
    hosts = [both, host("b", card("wg0", "fd00::2/64", "tunnel"))]
    assert [each.ip for each in choose({h.name: candidates(h, hosts) for h in hosts}, {}).values()] == [
        "fd00::1",
        "fd00::2",
    ]


def test_gloos_limit_is_only_a_warning_where_all_nodes_have_gpus():
    dual = Interface("eth0", "cable", (Address("10.1.0.1", 24), Address("fd00::1", 64)))
    hosts = [host("a", dual, address="fd00::1"), host("b", card("eth0", "fd00::2/64"))]
    for has_gpu, severity in ((False, "error"), (True, "warning")):
        survey = surveyed([dataclasses.replace(each, has_gpu=has_gpu) for each in hosts])
        finding = only(judge(survey, None, {}, True))
        assert (finding.id, finding.severity) == ("ip-family-mismatch", severity)


def test_a_firewall_between_two_nodes_of_one_machine_is_named():
    hosts = [lan("a"), dataclasses.replace(lan("a"), name="b"), lan("c")]
    finding = only(judge(surveyed(hosts, {"ab": FILTERED, "ba": FILTERED, "ca": FILTERED}), None, {}, True))
    assert (finding.id, finding.node) == ("ephemeral-ports-blocked", "a")
    assert "{ 192.168.1.1, 192.168.1.3 }" in finding.fix
    assert only(judge(surveyed(hosts, {"ab": FILTERED}), None, {}, True)).node == "b"


FAULTS = [
    FILTERED,
    {"outcome": "refused"},
    {"outcome": "no route"},
    {"outcome": "no route", "neighbour": False},
    {"large": False},
]


@given(st.dictionaries(st.sampled_from([a + b for a in "abcd" for b in "abcd" if a != b]), st.sampled_from(FAULTS)))
def test_every_failing_link_is_explained_and_no_bystander_is_blamed(failing):
    findings = list(judge(surveyed([lan(name) for name in "abcd"], failing), None, {}, True))
    blamed = [finding.node for finding in findings]
    assert all(None in blamed or a in blamed or b in blamed for a, b in failing)
    assert set(blamed) <= {None, *"".join(failing)} and bool(findings) == bool(failing)
    assert all(finding.id in CAUSES and finding.evidence and finding.fix for finding in findings)


@given(
    st.tuples(st.integers(1024, 40000), st.integers(40000, 65535)),
    st.none() | st.integers(1, 65535),
    st.integers(1, 65535),
)
def test_the_ports_to_open_are_those_that_training_uses(ephemeral, fixed, port):
    spans = training_ports([NetworkFacts((), ephemeral=ephemeral)], fixed)
    for each in (port, fixed or port, *ephemeral):
        used = each == fixed or 29500 <= each <= 29699 or ephemeral[0] <= each <= ephemeral[1]
        assert sum(low <= each <= high for low, high in spans) == used
