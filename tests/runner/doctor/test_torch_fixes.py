"""Following the doctor's fixes for torch ends, on a model-written stand-in for what PyTorch publishes."""

import re
from dataclasses import replace

from hypothesis import example, given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet

from rankdeck.runner.agent.model.readings import Driver
from rankdeck.runner.doctor import rules
from rankdeck.runner.doctor.torch_builds import RELEASES, builds_of
from rankdeck.runner.doctor.torch_choice import Pin
from tests.runner.doctor.recorded import CU121, RTX_5070_TI, card, case, node

CAPABILITIES = [(5, 2), (6, 1), (7, 0), (7, 5), (8, 6), (8, 9), (9, 0), (12, 0)]
BUILDS = {str(build): build for version in RELEASES for build in builds_of(version)}


def facts_of(name):
    """Flavours of one release differ in their NCCL, except in 2.11."""
    build = BUILDS[name]
    if not build.cuda:
        return {"python": "3.11.9", "torch": name}
    kernels = [f"sm_{major}{minor}" for major, minor in CAPABILITIES if build.runs_on((major, minor), "x86_64")]
    nccl = "2.28.9" if build.version.minor == 11 else f"2.{30 + build.version.minor}.{build.flavour[2:]}"
    cuda = ".".join(map(str, build.cuda))
    return {"python": "3.11.9", "torch": name, "cuda": cuda, "architectures": " ".join(kernels), "nccl": nccl}


def has_solution(machines):
    def usable_nccl(capability, driver):
        fitting = (b for b in BUILDS.values() if b.cuda and b.cuda[0] <= driver[0] and b.runs_on(capability, "x86_64"))
        return {facts_of(str(build))["nccl"] for build in fitting}

    return bool(set.intersection(*(usable_nccl(capability, driver) for capability, driver, _ in machines)))


MACHINES = st.tuples(
    st.sampled_from(CAPABILITIES), st.sampled_from([(11, 8), (12, 2), (12, 8), (13, 0)]), st.sampled_from(list(BUILDS))
)


@given(st.lists(MACHINES, min_size=1, max_size=4), st.booleans())
@example([((8, 9), (13, 0), "2.13.0+cpu"), ((12, 0), (13, 0), "2.13.0+cpu")], False)
@example([((8, 9), (12, 8), "2.13.0+cu126"), ((12, 0), (13, 0), "2.13.0+cu130")], True)
@example([((6, 1), (13, 0), "2.13.0+cu126"), ((12, 0), (13, 0), "2.13.0+cu130")], True)
def test_the_printed_fixes_end_with_no_finding_wherever_there_is_a_solution(machines, one_at_a_time):
    installed = {f"n{number}": build for number, (*_, build) in enumerate(machines)}
    for _ in range(2 * len(machines) + 1):
        nodes = [
            node(name, (card("card", capability, 8),), facts_of(installed[name]), Driver("1", driver))
            for name, (capability, driver, _) in zip(installed, machines, strict=True)
        ]
        findings = rules.judge(case(*nodes, traits=["nccl"]), rules.TORCH)
        fixes = [(found.node, re.search(r"torch==(\S+) --index-url \S+/(\w+)", found.fix)) for found in findings]
        fixes = [(name, "+".join(command.groups())) for name, command in fixes if command]
        if not fixes:
            break
        installed.update(fixes[:1] if one_at_a_time else fixes)
    assert not fixes, "the fixes go round in a circle"
    assert (not findings) == has_solution(machines)


def test_a_fix_keeps_to_the_projects_requirements_where_they_can_be_met():
    def fix(versions):
        pinned = replace(case(node("a", (RTX_5070_TI,), CU121)), torch_pin=Pin(SpecifierSet(versions)))
        return rules.judge(pinned, rules.TORCH)[0].fix

    assert "torch==2.8.0 " in fix("<2.9")
    assert "torch==2.13.0 " in fix("==2.4.1")
