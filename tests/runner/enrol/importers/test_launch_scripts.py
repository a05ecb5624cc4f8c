"""Scripts around torchrun, and other launchers' lines. All are model-written."""

import contextlib
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.errors import UsageError
from tests.inputs import each_input


@each_input("import-")
def test_a_stored_script(imported, text, case):
    result = imported(text, hosts=case["args"][1].split(","))
    assert case["expect"] == {
        "hosts": [node.host for node in result.nodes],
        "nproc": [node.nproc for node in result.nodes],
        "command": shlex.join(result.job.command),
        "env": result.job.env,
    }


SBATCH = "#!/bin/bash\n#SBATCH -N 2   # two\n#SBATCH --gres=gpu:a100:4\nmodule load cuda\n"
THROUGH_A_SHELL = r"""
nodes=( $( scontrol show hostnames $SLURM_JOB_NODELIST ) )
export MASTER_ADDR=$(srun --nodes=1 -w "${nodes[0]}" hostname -i | awk '{print $1}')
export LAUNCHER="accelerate launch --num_machines $SLURM_NNODES --machine_rank \$SLURM_PROCID \
    --num_processes $((SLURM_NNODES * $SLURM_GPUS_ON_NODE)) --main_process_ip $MASTER_ADDR --role $(hostname -s): "
export CMD="t.py --lr 1"
srun --wait=60 bash -c "$LAUNCHER $CMD" 2>&1 | tee "logs/$(date +"%F").txt"
"""


@pytest.mark.parametrize(
    ("text", "nproc", "command"),
    [
        ("torchrun --nnodes 2 -- t.py a -- b", 1, "t.py a -- b"),
        ("torchrun --nnodes 2 -m pkg.t -- --a", 1, "-m pkg.t --a"),
        (SBATCH + "srun -l torchrun --nnodes $SLURM_NNODES --nproc_per_node $SLURM_GPUS_ON_NODE t.py", 4, "t.py"),
        (SBATCH + "srun -J deepspeed --ntasks-per-node=3 python -u t.py --with deepspeed", 3, "t.py --with deepspeed"),
        (SBATCH + THROUGH_A_SHELL, 4, "t.py --lr 1"),
        ("srun -N2 sh -xc 'torchrun --nnodes $SLURM_NNODES --node-rank $SLURM_NODEID t.py'", 1, "t.py"),
        ('N=${N:-$(echo "$(nvidia-smi -L | grep -c ")")")}\ntorchrun --nproc_per_node "$N" t.py', None, "t.py"),
        (
            'A=${X:-${Y:-3}}\nC="$(which torchrun) --nproc_per_node $A"\nC+=" t.py"\neval $C > $(date +%F).log',
            3,
            "t.py",
        ),
        ("uv pip install deepspeed\nuv run deepspeed --num_gpus=2 --module pkg.t", 2, "-m pkg.t"),
        ("accelerate launch --multi_gpu --num-machines 2 --num_processes=6 t.py --debug", 3, "t.py --debug"),
        ("python -m accelerate.commands.launch --num_processes 2 -m pkg.t", 2, "-m pkg.t"),
        ('A="--num_gpus=2"\nif [ $# -ge 2 ]; then\n  A="$2"\nfi\ndeepspeed ${A:?} t.py', 2, "t.py"),
        ("deepspeed --hostfile gone t.py", None, "t.py"),
        ("torchrun --standalone --nproc_per_node 2 t.py", 2, "t.py"),
    ],
)
def test_other_wordings(imported, text, nproc, command):
    result = imported(text, hosts="ab")
    assert [(node.host, node.nproc) for node in result.nodes] == [("a", nproc), ("b", nproc)]
    assert (shlex.join(result.job.command), result.job.env) == (command, {})


@pytest.mark.parametrize(
    ("lines", "script"),
    [
        ('D=$(dirname "$0")\ntorchrun $D/t.py', "tools/t.py"),
        ('D=$( cd -- "$( dirname -- "${BASH_SOURCE[0]}" )" &> /dev/null && pwd )\ntorchrun "$D/../t.py"', "t.py"),
        ('D="$(dirname "$(readlink -f "$0")")"\nR=`dirname $D`\ntorchrun ${R}/src/t.py', "src/t.py"),
        ("torchrun ${0%/*}/t.py", "tools/t.py"),
        ('cd "$(dirname "$0")/.."\ntorchrun t.py', "t.py"),
        ('cd "$(dirname "$0")"\ntorchrun t.py', "tools/t.py"),
        ("torchrun $(git rev-parse --show-toplevel)/t.py", "t.py"),
    ],
)
def test_a_scripts_own_folder_is_written_from_the_projects(imported, tmp_path, lines, script):
    text = f'export PYTHONPATH="$(dirname "$0"):$PYTHONPATH"\n{lines}'
    result = imported(text, source=str(tmp_path / "tools/go.sh"), hosts="a")
    assert (result.job.command, result.job.env, result.nodes[0].workdir) == ((script,), {"PYTHONPATH": "tools"}, None)


def test_accelerates_flags_win_over_its_config_file(imported, tmp_path):
    config = "distributed_type: DEEPSPEED\nnum_machines: 2\nmachine_rank: 1\nnum_processes: 8\nmixed_precision: fp16\n"
    (tmp_path / "a.yaml").write_text(config + "deepspeed_config: {zero_stage: 2}")
    line = "accelerate launch --config_file a.yaml --num_processes 4 --gpu_ids 0,2 --zero_stage 3 t.py"
    result = imported(line, hosts="ab")
    assert [(node.nproc, node.gpus) for node in result.nodes] == [(2, (0, 2))] * 2
    assert result.job.env == {
        "ACCELERATE_MIXED_PRECISION": "fp16",
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3",
    }
    assert "Dropped --config_file gone" in imported("accelerate launch --config_file gone t.py").notes


@pytest.mark.parametrize(
    ("flags", "nodes"),
    [
        ("-H hosts --exclude b", [("a", 2, None), ("c", 1, None)]),
        ("--hostfile=hosts --num_nodes 2 --num_gpus 1", [("a", 1, None), ("b", 1, None)]),
        ("--hostfile hosts --include b@a:1", [("b", 4, None), ("a", 1, (1,))]),
        ("--include localhost:2,3", [(None, 2, (2, 3))]),
    ],
)
def test_deepspeeds_machines(imported, tmp_path, flags, nodes):
    (tmp_path / "hosts").write_text("a slots=2\nb slots=4\nc slots=1\n")
    result = imported(f"deepspeed {flags} t.py")
    assert [(node.host, node.nproc, node.gpus) for node in result.nodes] == nodes and "LOCAL_RANK" in result.notes


@pytest.mark.parametrize(
    ("text", "hosts", "nodes"),
    [
        ("torchrun --nnodes 2 --nproc_per_node 3 t.py", "abc", {"a": 3, "b": 3, "c": 3}),
        ("torchrun --nnodes 3 --node_rank 0 --master_addr a --nproc_per_node 2 t.py", "ab", {"a": 2, "b": 2}),
        ("torchrun --nnodes 2 --node_rank 1 --master_addr a --nproc_per_node 2 t.py", "b", {"a": 2, "b": 2}),
        ("me@a:~$ torchrun --nnodes 2 --node_rank 0 --nproc_per_node 4 t.py", "b", {"me@a": 4, "b": 4}),
        ("accelerate launch --num_machines 8 --machine_rank 0 --num_processes 32 t.py", "ab", {"a": 4, "b": 4}),
        ("deepspeed --num_nodes 4 --node_rank 0 --num_gpus 2 t.py", "ab", {"a": 2, "b": 2}),
        ("distributed_type: MULTI_GPU\nnum_machines: 4\nnum_processes: 8", "ab", {"a": 2, "b": 2}),
        ("a slots=1\nb slots=2\nc slots=3", ["me@c", "a"], {"me@c": 3, "a": 1}),
    ],
)
def test_hosts_decide_the_machines_and_each_gets_the_lines_settings(imported, text, hosts, nodes):
    assert [(node.host, node.nproc) for node in imported(text, hosts=hosts).nodes] == list(nodes.items())


def test_the_scripts_own_count_of_nodes_follows_the_cluster(imported):
    result = imported("torchrun --nnodes 4 t.py --num_nodes 4 trainer.num_nodes=4 --layers 4", hosts="ab")
    assert " ".join(result.job.command) == "t.py --num_nodes {{nnodes}} trainer.num_nodes={{nnodes}} --layers 4"
    assert "for 4 machines, and the job runs on the 2" in result.notes


def test_a_long_script_gives_few_notes_with_the_needless_last(imported):
    text = (
        SBATCH
        + """module load nccl\nsource env.sh\nmkdir -p logs\npython prepare.py --key abc\nnvidia-smi
    export MASTER_ADDR=$(hostname) MASTER_PORT=29500 NCCL_SOCKET_IFNAME=ib0 A=$SCRATCH/a B=$WORK HF_TOKEN=$T
    srun torchrun --nnodes 2 --rdzv_backend c10d --rdzv_id 1 --tee 3 --role x t.py > log"""
    )
    secret, commands, variables, needless, _ = imported(text, hosts="ab").notes.splitlines()
    assert "HF_TOKEN" in secret and "A (from $SCRATCH), B (from $WORK)" in variables
    assert "`module`, `source env.sh`, `mkdir`, `python prepare.py`:" in commands
    assert needless.startswith("Not needed") and all(word in needless for word in ("srun", "--tee", "MASTER_ADDR"))


def test_one_word_may_hold_two_paths_of_the_project(imported):
    assert imported('torchrun t.py "$PWD/a;$PWD/b" $PWD/logs/$0').job.command[1:] == ("a;./b", "logs/input")


PIECES = [*" \n'\"()}`-=@:1/", "$(", "${A:-", "$((", "$0", "$A", "dirname ", "cd ", "srun ", "bash -c ", "python "]
PIECES += ["--include ", "--num_machines ", "--config_file ", "--gpu_ids ", "-H ", "t.py", "eval ", "local ", "A+="]
TEXT = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


@given(TEXT, st.sampled_from(["accelerate launch", "deepspeed", "srun python", "torchrun"]), TEXT)
def test_any_script_is_read_or_refused(imported, before, launcher, after):
    with contextlib.suppress(UsageError):
        result = imported(f"{before}\n{launcher} {after} t.py", hosts="ab")
        assert result.job.command and not {"\0", "\1"} & set(result.notes + "".join(result.job.command))
