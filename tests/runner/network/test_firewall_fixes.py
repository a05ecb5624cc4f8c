"""The printed fixes, pasted into real firewalls."""

import json
import shutil

import pytest

from tests.lab.namespaces import ROOT_PATH
from tests.runner.doctor.doctor_lab import TRAIN
from tests.runner.network.network_lab import RESET, check, configure, enable_ufw, faults, ipv6_only, paste, shut

JOB = '[jobs.train]\ncommand = "train.py"\n'
SECOND_WALL = """table ip other { chain late { type filter hook input priority 50
    ct state new tcp dport != 22 iif eth0 drop; }; }"""


def needs(program):
    return pytest.mark.skipif(not shutil.which(program, path=ROOT_PATH), reason=f"needs {program}")


def only_fix(lab):
    result = lab.rankdeck("net", "--json")
    (finding,) = json.loads(result.stdout)["findings"]
    assert (result.returncode, finding["id"], finding["node"]) == (1, "ephemeral-ports-blocked", "n2")
    return finding["fix"]


def assert_trains(lab):
    result = lab.rankdeck("run", timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "n2 is rank 1, sum 2" in result.stdout


@pytest.mark.slow
def test_the_nftables_fix_opens_every_chain_to_the_peers_alone(lab):
    configure(lab, JOB, {"train.py": TRAIN}, nodes=["n1", "n2"])
    shut(lab["n2"], RESET)
    lab["n2"].network.run("nft", SECOND_WALL)
    paste(lab["n2"], only_fix(lab))
    assert_trains(lab)
    configure(lab)
    links = json.loads(lab.rankdeck("net", "--json").stdout)["links"]
    assert [(link["from"], link["to"]) for link in links if not link["ok"]] == [("n3", "n2")]


@pytest.mark.slow
@needs("ufw")
def test_the_ufw_fix_lets_a_job_train(make_lab):
    lab = make_lab(2)
    configure(lab, JOB, {"train.py": TRAIN})
    enable_ufw(lab["n2"])
    refused = lab.rankdeck("run")
    assert refused.returncode == 1 and "sudo ufw" in refused.stderr
    paste(lab["n2"], only_fix(lab))
    assert_trains(lab)


@pytest.mark.slow
@needs("iptables")
async def test_the_iptables_fix(make_lab):
    lab = make_lab(2)
    lab["n2"].root("iptables", "-A", "INPUT", "-p", "tcp", "--syn", "!", "--dport", "22", "-j", "REJECT")
    lab["n2"].root("sh", "-c", "mkdir -p /run/systemd/units && touch /run/systemd/units/invocation:iptables.service")
    (finding,) = (await check(lab)).findings
    assert "sudo iptables" in finding.fix and "nft" not in finding.fix
    paste(lab["n2"], finding.fix)
    assert (await check(lab, thorough=True)).findings == []


@pytest.mark.slow
async def test_an_ipv6_only_cluster_gets_an_ipv6_fix_and_trains(make_lab):
    lab = make_lab(2)
    ipv6_only(lab, lab.hosts)
    shut(lab["n2"], RESET)
    report = await check(lab)
    assert faults(report) == [("ephemeral-ports-blocked", "n2", "error")]
    assert report.routes == {"n1": ("fd77::11", "eth0"), "n2": ("fd77::12", "eth0")}
    paste(lab["n2"], report.findings[0].fix)
    configure(lab, JOB, {"train.py": TRAIN})
    assert_trains(lab)
    assert json.loads(lab.rankdeck("net", "--speed", "--json", timeout=280).stdout)["all_reduce"]["ranks"] == 2
