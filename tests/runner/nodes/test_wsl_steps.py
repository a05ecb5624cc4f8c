"""Messages, the catalogue and the guide give the same steps for WSL2."""

from pathlib import Path

from rankdeck.runner.agent.network.facts import NetworkFacts
from rankdeck.runner.explain.catalogue import CAUSES
from rankdeck.runner.network.rules.firewall_rules import Opening, training_ports, windows_commands
from rankdeck.runner.nodes.wsl_steps import SSHD_COMMANDS, hyperv_rule, port_proxy, reach_wsl


def test_the_printed_rules_hold_after_wsl_takes_another_range_of_ports():
    def printed(ephemeral):
        return windows_commands(Opening(("192.0.2.1",), training_ports([NetworkFacts((), ephemeral=ephemeral)], None)))

    assert printed((44620, 48715)) == printed((60000, 64095))
    assert hyperv_rule(["192.0.2.1"]) in printed((44620, 48715))


def test_the_catalogue_has_the_same_rule():
    assert hyperv_rule(["PEER_ADDRESS"]) in CAUSES["hyperv-firewall"].fix


def test_the_guide_has_the_steps_that_are_printed():
    guide = " ".join((Path(__file__).parents[3] / "docs/setup.md").read_text().replace("`\n", "").split())
    for command in (*SSHD_COMMANDS, *(line.strip() for line in port_proxy(""))):
        assert command in guide and command in reach_wsl()
    rule = hyperv_rule([])
    assert rule in guide and rule in reach_wsl()
