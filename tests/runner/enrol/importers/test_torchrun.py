import contextlib
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.errors import UsageError

THREE_TERMINALS = """\
On Bob's desktop:
```bash
(llm) dev@desktop:~/llm$ export NCCL_SOCKET_IFNAME=Ethernet NCCL_TIMEOUT=600
(llm) dev@desktop:~/llm$ export HF_TOKEN=hf_abc123 TOKENIZERS_PARALLELISM=false
(llm) dev@desktop:~/llm$ torchrun --nnodes=3 --nproc_per_node=2 --node_rank=0 \\
>   --master_addr=192.0.2.10 --master_port=29500 train.py --note "it's #1" --hf_token $HF_TOKEN
```
[ann@laptop llm]$ conda activate llm
[ann@laptop llm]$ CUDA_VISIBLE_DEVICES=1 TOKENIZERS_PARALLELISM=false torchrun –nnodes 3 –node-rank 2 \\\x20
    # the desktop
    –master-addr 192.0.2.10 train.py --note “it's #1” --hf_token=hf_abc123
"""

SCRIPT = """\
#!/bin/bash
set -euo pipefail
export MASTER_ADDR=192.0.2.10 MASTER_PORT=${PORT:-29600}
export NCCL_DEBUG=INFO  # noisy
export PYTHONPATH=$PYTHONPATH:src
export CACHE=$SCRATCH/cache
NODE_RANK=$1
DISTRIBUTED="--nnodes 2 --nproc-per-node $(nvidia-smi -L | wc -l) --node-rank $NODE_RANK"
ARGS=(
    --lr 3e-4   # tuned
    --name "my run"
)
nohup python -u -m torch.distributed.launch $DISTRIBUTED --master_addr "$MASTER_ADDR" --master_port $MASTER_PORT \\
    --max_restarts 3 -m pkg.train "${ARGS[@]}" --init tcp://${MASTER_ADDR}:$MASTER_PORT "$@" > out.log 2>&1 &
"""

OVER_SSH = """\
ssh -p 2222 -i ~/.ssh/lab dev@a "cd '/srv/final project' && source ~/venv/bin/activate && \\
  torchrun --nnodes 2 --rdzv_backend c10d --rdzv_endpoint b:29400 --rdzv_id 1 train.py" &
ssh b <<'EOF'
cd work
OMP_NUM_THREADS=4 /opt/env/bin/torchrun --nnodes 2 --rdzv_backend c10d --rdzv_endpoint b:29400 train.py | tee log
EOF
"""


def test_lines_pasted_from_terminals(imported):
    result = imported(THREE_TERMINALS)
    assert [(n.host, n.workdir, n.nproc, n.gpus) for n in result.nodes] == [
        ("dev@desktop", "~/llm", 2, None),
        ("ann@laptop", None, 1, (1,)),
    ]
    assert result.job.command == ("train.py", "--note", "it's #1")
    assert (result.job.env, result.job.pass_env) == ({"TOKENIZERS_PARALLELISM": "false"}, ("HF_TOKEN",))
    assert "hf_abc123" not in result.text + result.notes
    for word in ("NCCL_SOCKET_IFNAME", "NCCL_TIMEOUT", "conda activate llm", "--hf_token", "does not name 1"):
        assert word in result.notes


def test_a_transcript_with_colours_reads_the_same(imported):
    coloured = THREE_TERMINALS.replace("dev@desktop:", "\x1b]0;title\x07\x1b[01;32mdev@desktop\x1b[00m:")
    assert imported(coloured).text == imported(THREE_TERMINALS).text


def test_a_launch_script(imported):
    result = imported(SCRIPT, hosts=["laptop"])
    assert [(node.host, node.nproc) for node in result.nodes] == [("192.0.2.10", None), ("laptop", None)]
    arguments = ("--lr", "3e-4", "--name", "my run", "--init", "tcp://{{master_addr}}:{{master_port}}")
    assert result.job.command == ("-m", "pkg.train", *arguments)
    assert (result.job.port, result.job.restarts) == (29600, 3)
    assert result.job.env == {"NCCL_DEBUG": "INFO", "PYTHONPATH": "src"}
    for word in ("$SCRATCH", "nohup", "redirection", "LOCAL_RANK", "$@"):
        assert word in result.notes


def test_lines_sent_over_ssh(imported):
    result = imported(OVER_SSH)
    assert [(n.host, n.identity_file, n.workdir, n.python, n.env) for n in result.nodes] == [
        ("dev@a:2222", "~/.ssh/lab", "/srv/final project", "~/venv/bin/python", {}),
        ("b", None, "work", "/opt/env/bin/python", {"OMP_NUM_THREADS": "4"}),
    ]
    assert "--rdzv-backend" in result.notes


def test_one_script_for_every_machine_gives_each_its_settings(imported):
    line = "CUDA_VISIBLE_DEVICES=0,1 torchrun --nnodes 3 --nproc_per_node 2 --node_rank $R --master_addr <IP> t.py"
    assert [(node.nproc, node.gpus) for node in imported(line, hosts="abc").nodes] == [(2, (0, 1))] * 3


def test_one_machine_is_this_one(imported):
    result = imported("$ torchrun --standalone --nproc 4 --no-python ./run.sh --node_rank 0\n$ torchrun other.py")
    assert [(node.local, node.nproc) for node in result.nodes] == [(True, 4)]
    assert (result.job.launcher, result.job.command) == ("env", ("./run.sh", "--node_rank", "{{node_rank}}"))
    assert "line 2" in result.notes


def test_a_script_may_speak_of_processes_and_tokenizers(imported):
    result = imported('echo "num_processes: 1"\nTOKENIZER_PATH=gpt2\ntorchrun t.py --vocabulary $TOKENIZER_PATH')
    assert result.job.command == ("t.py", "--vocabulary", "gpt2")


def test_the_masters_address_is_not_added_to_a_full_cluster(imported):
    line = "torchrun --nnodes 2 --master-addr 192.0.2.10 train.py"
    result = imported(line, '[nodes.a]\n[nodes.b]\n[jobs.train]\ncommand = "old.py"\n')
    assert (len(result.nodes), result.job.name) == (2, "train-2")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("torchrun --nnodes 2\n  train.py", "no script"),
        ("torchrun --epochs 3 train.py", "not a flag"),
        ("torchrun --nnodes two train.py", "--nnodes is `two`"),
        ("torchrun --nnodes 2 --node-rank 2 train.py", "does not fit"),
        ("torchrun $ARGS train.py", r"\$ARGS is not set"),
        ("true\ntorchrun train.py --name 'x", "line 2: a quote"),
        ("torchrun --nnodes 2 train.py", "does not name 2"),
        ("mpirun -np 4 python train.py", "starts mpirun"),
    ],
)
def test_refusals(imported, text, complaint):
    with pytest.raises(UsageError, match=complaint):
        imported(text)


@given(
    st.lists(st.integers(1, 8), min_size=1, max_size=4),
    st.lists(st.text(st.sampled_from([*"ab -=$#;&|<>()'\"\\*é"]), max_size=8), max_size=4),
    st.sampled_from(["torchrun", "python3 -m torch.distributed.run"]),
    st.sampled_from("-_"),
    st.sampled_from(["=", " "]),
    st.sampled_from([" ", " \\\n  "]),
    st.randoms(),
)
def test_every_spelling_means_the_same(imported, counts, arguments, program, dash, equals, gap, random):
    lines = []
    for rank, count in enumerate(counts):
        flags = {"nnodes": len(counts), "node-rank": rank, "nproc-per-node": count}
        spelt = [f"--{flag.replace('-', dash)}{equals}{value}" for flag, value in flags.items()]
        lines.append(gap.join([program, *random.sample(spelt, 3), "train.py", *map(shlex.quote, arguments)]))
    random.shuffle(lines)
    result = imported("\n".join(lines), hosts=[f"h{rank}" for rank in range(len(counts))])
    assert [node.nproc for node in result.nodes] == counts
    # torchrun itself drops a `--` that follows the script.
    assert result.job.command == ("train.py", *arguments[arguments[:1] == ["--"] :])


PIECES = [
    *" \n\\'\"$(){}<>&|;#=~-1a",
    "torchrun ",
    "export ",
    "ssh ",
    "cd ",
    "A=",
    "$A",
    "--nnodes",
    "me@h:~$ ",
    "t.py",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join), st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_is_read_or_refused(imported, before, after):
    with contextlib.suppress(UsageError):
        result = imported(f"{before}\ntorchrun {after}")
        assert result.job.command and "\0" not in result.notes
