"""Shell scripts and console scripts as a job's command, with or without a launcher of their own."""

import pytest

from .project import DDP, Project, order

SUM = """
import os, torch, torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
print(f"rank {dist.get_rank()} counts {total.item():.0f}")
dist.destroy_process_group()
"""
SPAWN = """
import os, torch, torch.distributed as dist

def train(local_rank):
    rank = int(os.environ["NODE_RANK"]) + local_rank
    dist.init_process_group("gloo", rank=rank, world_size=3)
    print(f"spawned {rank}")
    dist.barrier()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=int(os.environ["NPROC_PER_NODE"]))
"""
ALONE = """
import sys, torch

optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
for _ in range(int(sys.argv[1])):
    optimizer.step()
"""
UNEVEN = {"n1": {}, "n2": {"nproc": 2}}


def run(project, status=0):
    result = project.lab.rankdeck("run", timeout=250)
    assert result.returncode == status, result.stdout + result.stderr
    return project.runs()[0]


def test_the_ranks_of_a_shell_scripts_torchrun_are_watched_through_the_tunnel(make_lab):
    lab = make_lab(2)
    stepping = DDP.replace("    obey()\n    time", "    optimizer.step()\n    obey()\n    time")
    stepping = stepping.replace("for step in", "optimizer = torch.optim.SGD(model.parameters())\nfor step in")
    files = {"run.sh": "echo prepared $(python -c 'print(6 * 7)')\ntorchrun train.py\necho status ignored\n"}
    project = Project(lab, stepping, UNEVEN, files, command="run.sh")
    project.config["tunnel"] = "always"
    project.save()
    project.start()
    project.await_log(lab["n2"], " 2 |training: restarts 0, world 3")
    assert project.log(lab["n2"]).count("prepared 42") == 1
    assert "train.py" in lab.rankdeck("stacks", check=True).stdout
    project.await_run(lambda run: run["progress"]["step"])
    order(lab["n2"], "raise KeyError(f'lost {RANK}')")
    cause = project.await_state("failed")["findings"][0]
    assert cause["node"] == "n2" and cause["summary"] in [f"rank {n} raised KeyError: 'lost {n}'" for n in (1, 2)]
    project.await_nothing_left()


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("torchrun --standalone train.py", {"launcher": "env"}),
        pytest.param("torchrun --standalone --nproc_per_node=2 train.py", {}, marks=pytest.mark.slow),
        pytest.param("torchrun train.py", {"launcher": "torchrun"}, marks=pytest.mark.slow),
    ],
)
def test_ranks_that_never_met_are_a_failure(make_lab, line, keys):
    project = Project(make_lab(2), SUM, files={"run.sh": line}, command="bash run.sh", restarts=2, **keys)
    project.config["tunnel"] = "always"
    project.save()
    failed = run(project, 1)
    assert failed["attempt"] == 1 and failed["findings"][0]["id"] == "ranks-never-met"
    assert "--standalone" in failed["findings"][0]["fix"]


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "launcher", "status"), [(1, "torchrun", 1), (10**12, "torchrun", 1), (1, "env", 0)])
def test_ranks_without_a_group_may_train_only_under_env(make_lab, steps, launcher, status):
    project = Project(make_lab(2), ALONE, command=f"python train.py {steps}", launcher=launcher)
    assert [found["id"] for found in run(project, status)["findings"]][:1] == ["ranks-never-met"] * status


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("torchrun train.py", {"launcher": "env"}),
        ("python train.py", {}),
        ("torchrun --standalone train.py > /dev/null\ntorchrun train.py", {}),
        ("torchrun --nnodes $NNODES --rdzv_backend c10d --rdzv_endpoint $MASTER_ADDR:$MASTER_PORT train.py", {}),
        (
            "python -m accelerate.commands.launch --multi_gpu --num_machines $NNODES --machine_rank $NODE_RANK "
            "--num_processes $NNODES --main_process_ip $MASTER_ADDR --main_process_port $MASTER_PORT train.py",
            {"launcher": "node"},
        ),
    ],
)
def test_a_shell_scripts_ranks_meet_through_the_tunnel(make_lab, line, keys):
    project = Project(make_lab(2), SUM, files={"run.sh": line}, command="./run.sh", **keys)
    project.config["tunnel"] = "always"
    project.save()
    run(project)
    assert " counts 2" in project.log(project.lab["n2"])


@pytest.mark.slow
def test_ranks_that_a_script_spawns_are_told_apart(make_lab):
    project = Project(make_lab(2), SPAWN, UNEVEN, launcher="node")
    run(project)
    assert " 2 |spawned 2" in project.log(project.lab["n2"])


@pytest.mark.slow
def test_a_stop_lets_a_programs_ranks_save_and_runs_no_further_line(make_lab):
    lab = make_lab(1)
    saving = "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), print('saved'), os._exit(0)))\ndist.init_"
    files = {"run.sh": "torchrun train.py\ntouch uploaded\n"}
    project = Project(lab, DDP.replace("dist.init_", saving), files=files, command="run.sh")
    project.start()
    lab.rankdeck("stop", check=True)
    assert "|saved" in project.log(lab["n1"]) and not (lab["n1"].home / "rankdeck/project/uploaded").exists()
    project.await_nothing_left()


@pytest.mark.parametrize(
    ("text", "words"), [("echo a\r\necho b\r\n", "Windows line ends"), ("echo no data\nexit 3", "no data")]
)
def test_a_failing_program_is_named_with_its_last_words(make_lab, text, words):
    project = Project(
        make_lab(1), nodes={"n1": {"nproc": 2}}, files={"run.sh": text}, command="run.sh", launcher="node"
    )
    (cause,) = run(project, 1)["findings"]
    assert cause["summary"].startswith("run.sh exited with status") and words in cause["evidence"]
