"""A node's command and environment for one attempt."""

from rankdeck.runner.agent.model.layout import place
from rankdeck.runner.agent.model.spec import NodeSpec, RunSpec


def run_of(*nodes, command=("train.py",), **fields):
    return RunSpec("r1", "project", "job", 0.0, command, nodes, **fields)


def test_sizes_in_the_command_are_those_of_the_attempt():
    nodes = [NodeSpec(name, "python", "/w", nproc) for name, nproc in (("a", 1), ("b", 4), ("c", 2))]
    spec = run_of(*nodes, command=("t.py", "{{nnodes}}x{{nproc}}", "{{world_size}}", "out/{{run}}", "{{other}}"))
    assert place(spec, "c", ["a", "b", "c"], 1, 29500).command[1:] == ("3x2", "7", "out/r1", "{{other}}")
    assert place(spec, "c", ["a", "c"], 2, 29500).command[1:3] == ("2x2", "3")


def test_only_a_program_that_runs_once_on_each_node_gets_torchruns_defaults():
    def env(launcher, command, nproc):
        nodes = [NodeSpec("a", "python", "/w", address="fd00::1"), NodeSpec("b", "python", "/w", nproc)]
        return place(run_of(*nodes, command=(command,), launcher=launcher), "b", ["a", "b"], 1, 29500).env

    expected = {"NNODES": "2", "NPROC_PER_NODE": "3", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "[fd00::1]"}
    assert expected.items() <= env("node", "run.sh", 3).items()
    assert "PET_NNODES" in env("env", "run.sh", 1)
    for others in (env("env", "run.sh", 3), env("env", "train.py", 1), env("torchrun", "run.sh", 1)):
        assert others["NNODES"] == "2" and "PET_NNODES" not in others
