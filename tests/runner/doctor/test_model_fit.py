"""The doctor says when the built-in trainer's model does not fit, and what would."""

import json
from dataclasses import replace

import pytest

from rankdeck.runner.doctor.rules.case import ModelMemory
from rankdeck.runner.doctor.rules.gpus import model_fits
from tests.runner.doctor.recorded import GIB, case, node


@pytest.mark.parametrize(
    ("flags", "needed", "blamed", "fix"),
    [
        ("", 7, [], ""),
        ("", 12, ["b"], "--split layers: the 2 ranks then need about 6.0 GiB"),
        ("", 30, ["a", "b"], "would need more nodes"),
        ("--split layers", 12, [], ""),
        ("--split=layers", 30, [None], "Add a node"),
    ],
)
def test_on_a_16_and_an_8_gib_card(flags, needed, blamed, fix):
    cards = {"a": 16, "b": 8}
    nodes = [replace(node(name), model_memory=ModelMemory(needed * GIB, free * GIB)) for name, free in cards.items()]
    findings = list(model_fits(case(*nodes, command=f"-m rankdeck.runner.train {flags}")))
    assert [found.node for found in findings] == blamed
    assert all(fix in found.fix for found in findings)


@pytest.mark.slow
def test_the_real_trainer_is_asked_on_the_node(make_lab):
    lab = make_lab(1)
    huge = {"model_type": "llama", "hidden_size": 16384, "num_hidden_layers": 120, "num_attention_heads": 128}
    command = "-m rankdeck.runner.train --model huge --dataset synthetic_text"
    lab.project({"cluster.toml": f'[nodes.n1]\npython = "{lab.python}"\n[jobs.train]\ncommand = "{command}"\n'})
    lab["n1"].write("rankdeck/project/huge/config.json", json.dumps(huge))
    findings = json.loads(lab.rankdeck("doctor", "--json", timeout=200).stdout)["findings"]
    assert [(found["id"], found["node"]) for found in findings if found["severity"] == "error"] == [
        ("model-too-large", "n1")
    ], findings
