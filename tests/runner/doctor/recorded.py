"""Facts of machines that the tests cannot have. They are model-written in the shape of real ones, not captured."""

from dataclasses import replace

from rankdeck.runner.agent.machine.facts.host import HostFacts, Space
from rankdeck.runner.agent.machine.facts.packages import Packages, TorchFacts
from rankdeck.runner.agent.machine.facts.paths import PathFacts
from rankdeck.runner.agent.machine.facts.power import Power
from rankdeck.runner.agent.machine.facts.script import Script
from rankdeck.runner.agent.machine.windows import WindowsFacts, WslConfig
from rankdeck.runner.agent.model.readings import Driver, Gpu, Machine, Python, Sample
from rankdeck.runner.agent.model.spec import NodeSpec, RunSpec
from rankdeck.runner.doctor.rules.case import Case, Subject
from rankdeck.runner.nodes.snapshot import NodeState

MIB, GIB = 1 << 20, 1 << 30


def card(name, capability, memory):
    return Gpu(0, "GPU-0", name, capability, memory_used=400 * MIB, memory_total=memory * GIB, processes=())


RTX_5070_TI = card("RTX 5070 Ti", (12, 0), 16)
RTX_4070 = card("RTX 4070", (8, 9), 8)
GTX_1080 = card("GTX 1080", (6, 1), 8)
TWO_CARDS = (RTX_4070, replace(RTX_4070, index=1, uuid="GPU-1"))
DRIVER = Driver("580.65.06", (13, 0))

CU128 = {
    "python": "3.11.9",
    "torch": "2.8.0+cu128",
    "cuda": "12.8",
    "architectures": "sm_70 sm_75 sm_80 sm_86 sm_90 sm_100 sm_120",
    "nccl": "2.27.3",
    "nccl_loaded": "2.27.3",
    "nccl_library": "/home/dev/env/lib/python3.11/site-packages/nvidia/nccl/lib/libnccl.so.2",
    "nccl_packages": "nvidia_nccl_cu12-2.27.3",
}
CU121 = CU128 | {
    "torch": "2.4.1+cu121",
    "cuda": "12.1",
    "architectures": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    "nccl": "2.20.5",
    "nccl_loaded": "2.20.5",
    "nccl_packages": "nvidia_nccl_cu12-2.20.5",
}
CPU = {"python": "3.11.9", "torch": "2.8.0+cpu"}

WINDOWS = WindowsFacts(
    networking_mode="mirrored",
    build=26100,
    profile="C:\\Users\\dev",
    wslconfig=WslConfig(
        {"wsl2.networkingmode": "mirrored", "wsl2.memory": "24GB", "general.instanceidletimeout": "-1"}
    ),
    memory_total=32 * GIB,
    drive="C:",
    drive_free=200 * GIB,
    sleep_after=0,
)


def node(
    name,
    gpus=(RTX_4070,),
    torch=CU128,
    driver=DRIVER,
    windows=None,
    packages=None,
    clock=0.01,
    ram=24 * GIB,
    spec=None,
    files=None,
    **host,
):
    """A healthy node, but for what is given. `spec` and `host` change those fields."""
    machine = Machine(name, "dev", "/home/dev", "/home/dev/p", name, "6.8.0", "x86_64", bool(windows), 8, driver)
    python = Python("/home/dev/env/bin/python", "conda", "3.11.9", torch.get("torch"))
    state = NodeState(name, True, None, machine, python, Sample(gpus, memory_total=ram), 0, 0.001, clock)
    placed = NodeSpec(name, python.path, machine.workdir, len(gpus) or 1, tuple(gpu.uuid for gpu in gpus) or None)
    facts = HostFacts(
        disk=Space(100 * GIB, 500 * GIB),
        shm=Space(8 * GIB, 8 * GIB),
        memory=Space(20 * GIB, ram),
        file_limit=1 << 20,
        interfaces={"lo": ("127.0.0.1",), "enp4s0": ("192.0.2.10",), "docker0": ("172.17.0.1",), "wlo1": ()},
        paths={"train.py": PathFacts(900, "900-aa"), **(files or {})},
        power=Power(logind={}, linger=True),
    )
    placed = replace(placed, **{"address": "192.0.2.10", "interface": "enp4s0", **(spec or {})})
    return Subject(
        placed, state, replace(facts, **host), TorchFacts.from_stored(torch), packages or Packages(), windows
    )


def case(*nodes, command="train.py", traits=(), required=(), launching=False, live=(), **settings):
    settings = {"min_nodes": len(nodes), **settings}
    spec = RunSpec("run", "p", "train", 0, tuple(command.split()), tuple(n.spec for n in nodes), **settings)
    script = Script(dict.fromkeys(required, "train.py:1"), (), dict.fromkeys(traits, "train.py:7"))
    return Case(spec, nodes, script, frozenset(live), launching)
