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
