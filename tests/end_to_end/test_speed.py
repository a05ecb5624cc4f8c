"""Step times reach the operator from unchanged scripts, and `balance` works across hosts."""

import json

import pytest

from tests.benchmarks.speed_scripts import LOOP, TRAINER
from tests.end_to_end.project import Project

ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def test_a_slow_loader_is_named_at_the_end_and_by_show(make_lab):
    project = Project(lab := make_lab(2), LOOP, env=ONE_THREAD)
    ended = lab.rankdeck("run", "--", "--loading", "0.3", "--steps", "10", check=True)
    assert "Loading data on n2 takes" in ended.stderr and "num_workers=" in ended.stderr
    assert '"event"' not in ended.stdout + lab.rankdeck("logs", check=True).stdout
    (run,) = project.runs()
    assert run["progress"]["step"] == 10 and run["timing"]["bottleneck"] == "data" and run["advice"]["gain"] > 1.25
    first, second = run["timing"]["ranks"]
    assert [*first] == ["rank", "node", "data", "compute", "network", "waiting", "other"]
    assert (first["node"], second["node"]) == ("n1", "n2") and second["data"] >= 0.3 and first["waiting"] > 0.15
    shown = lab.rankdeck("show", check=True).stdout
    assert "WAITING" in shown and run["advice"]["text"] in shown


@pytest.mark.slow
def test_balance_works_through_the_tunnel_with_compression(make_lab):
    project = Project(lab := make_lab(2), TRAINER, env=ONE_THREAD, balance=True, compress="powersgd")
    project.config["tunnel"] = "always"
    project.save()
    printed = lab.rankdeck("run", "--", "0.01", "0.3", "10", check=True, timeout=280).stdout
    assert "balance now gives the ranks 7, 1 micro-batches" in printed and 'compress = "powersgd" is on' in printed
    assert json.loads(lab.rankdeck("show", "--json").stdout)["runs"][0]["transport"] == "ssh"
