"""One node's software beside the other nodes', without the rest of the doctor's work."""

from ..agent.machine.facts.installed_torch import TorchFacts
from ..agent.model.spec import NodeSpec
from ..errors import RankdeckError
from ..nodes.cluster import Cluster
from ..tasks import on_each
from .drift import Drift, drift
from .examine import NodeFacts, node_facts
from .rules.case import Subject

_IMPORT_EVERYWHERE_UP_TO = 8


async def compare_environment(cluster: Cluster, node: str) -> tuple[NodeFacts, Drift]:
    """The facts of `node`, and the table that compares it with the others.

    In a large cluster torch is imported only on `node`, and the others are known by their version numbers.
    """
    others = [name for name, state in cluster.nodes.items() if state.online and name != node]
    asked = [node, *others] if len(others) < _IMPORT_EVERYWHERE_UP_TO else [node]
    await on_each(others, cluster.python)
    answers = await on_each(asked, lambda name: node_facts(cluster, name))
    if isinstance(own := answers[node], RankdeckError):
        raise own
    torch = {name: facts.torch for name, facts in answers.items() if isinstance(facts, NodeFacts)}
    subjects = [
        Subject(NodeSpec(name, "", ""), state, torch=torch.get(name) or TorchFacts())
        for name, state in cluster.nodes.items()
        if state.online
    ]
    return own, drift(subjects)
