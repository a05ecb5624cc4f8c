"""Whether the built-in trainer's language model fits in the nodes' memory."""

from collections.abc import Iterator

from ...findings import Finding
from ...text import plural, size
from .case import Case
from .command import options

_SMALLER = "--lora or --load-in-4bit, or take a smaller model"


def model_fits(case: Case) -> Iterator[Finding]:
    known = [(node, memory) for node in case.nodes if (memory := node.model_memory) and memory.free is not None]
    ranks = sum(node.spec.nproc for node in case.nodes)
    needed = max((memory.needed for _, memory in known), default=0)
    free = {node.name: memory.free or 0 for node, memory in known}
    together = sum(free[node.name] * node.spec.nproc for node, _ in known)
    too_small = len(known) == len(case.nodes) and needed > together
    evidence = f"Free for each rank: {', '.join(f'{size(room)} on {name}' for name, room in free.items())}."
    if ("split", "layers") in options(case.spec.command):
        if too_small:
            summary = f"the model needs about {size(needed)}, and the ranks together have {size(together)}"
            yield Finding("model-too-large", "error", None, summary, evidence, f"Add a node, {_SMALLER}.")
        return
    fix = f"Add --split layers: the {plural(ranks, 'rank')} then need about {size(needed // ranks)} each on average."
    fix = f"Add {_SMALLER}. Even --split layers would need more nodes." if too_small else f"{fix}\nOr add {_SMALLER}."
    for node, memory in known:
        if memory.needed > free[node.name]:
            summary = f"the model needs about {size(memory.needed)} on each rank, and it has {size(free[node.name])}"
            yield node.finding("model-too-large", "error", summary, evidence, fix)
