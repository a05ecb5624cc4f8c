"""Starting, following and stopping runs on SSH hosts."""

import json
import re
import signal
import stat
import subprocess

import pytest

from tests.lab import wait_until

from .project import DDP, PLAIN, Project, order, processes, ranks, read_until, temporary_files

REPORT = """
import getpass, json, os, shutil, sys
import torch, torch.distributed as dist
import helper

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print("report", json.dumps({
    "rank": dist.get_rank(), "total": total.item(), "argv": sys.argv, "name": __name__, "cwd": os.getcwd(),
    "python": shutil.which("python"), "helper": helper.__file__, "mine": os.environ["MINE"],
    "path": os.environ["PYTHONPATH"].split(":")[0], "interface": os.environ["GLOO_SOCKET_IFNAME"],
    "user": getpass.getuser(),
}))
open(f"rank{dist.get_rank()}.txt", "w").write(getpass.getuser())
dist.destroy_process_group()
"""
AWKWARD = ["--log", "$$", "${local_rank}", "", 'it\'s "quoted"', "--", "a b", "--n", "é\\", "$(touch x)", "{{other}}"]


def test_an_unchanged_script_trains_on_stock_hosts_that_differ(lab):
    """In user name, folder, Python, number of ranks and variables. n3's Python has to be found."""
    users = {"n1": "ops", "n2": "dev", "n3": "ana.b"}
    folders = {"n1": "rankdeck/project", "n2": "final project", "n3": "rankdeck/project"}
    environments = {"n1": "/home/ops/venv", "n2": "/home/dev/my envs/torch", "n3": "/home/ana.b/ml"}
    for host in lab.hosts[1:]:
        host.rename_user(users[host.name])
    for host in lab.hosts:
        host.run("mkdir", "-p", environments[host.name])
        host.run("cp", "-r", f"{lab.folder}/venv/.", environments[host.name])
    nodes = {
        "n1": {"python": "/home/ops/venv/bin/python"},
        "n2": {"host": "dev@n2", "workdir": "~/final project", "python": "~/my envs/torch/bin/python", "nproc": 2},
        "n3": {"host": "ana.b@n3", "env": {"MINE": "n3's"}},
    }
    project = Project(
        lab, REPORT, nodes, {"helper.py": ""}, command="train.py {{node_rank}}", env={"PYTHONPATH": "lib"}
    )
    project.config["defaults"] = {"env": {"MINE": "default"}}
    project.save()
    lab["n1"].popen("python3", "-c", "import socket, time; s = socket.create_server(('', 29500)); time.sleep(600)")
    result = lab.rankdeck("run", "--", *AWKWARD)
    assert result.returncode == 0, result.stderr + result.stdout
    lines = [line for line in result.stdout.splitlines() if "| report " in line]
    reports = {tuple(line.split()[:2]): json.loads(line.partition("report ")[2]) for line in lines}
    assert sorted(reports) == [("n1", "0"), ("n2", "1"), ("n2", "2"), ("n3", "3")]
    for (node, rank), report in reports.items():
        folder = f"/home/{users[node]}/{folders[node]}"
        assert report == {
            "rank": int(rank),
            "total": 4,
            "argv": ["train.py", str(int(node[1]) - 1), *AWKWARD],
            "name": "__main__",
            "cwd": folder,
            "python": f"{environments[node]}/bin/python",
            "helper": f"{folder}/helper.py",
            "mine": "n3's" if node == "n3" else "default",
            "path": "lib",
            "interface": "eth0",
            "user": users[node],
        }
    lab.rankdeck("pull", check=True)
    assert (project.folder / "pulled/n2/rank2.txt").read_text() == "dev"
    assert [(run["state"], run["attempt"], run["findings"]) for run in project.runs()] == [("succeeded", 1, [])]
    project.await_nothing_left(lab.hosts[1:])
    assert not temporary_files(lab["n2"])


def test_one_rank_failing_ends_the_run_with_one_cause(lab):
    project = Project(lab, DDP)
    running = lab.rankdeck_process("run")
    project.await_training()
    order(lab["n2"], "raise ValueError('bad batch')")
    assert running.wait(120) == 1
    assert running.stdout.read().count("error rank-failed on n2: rank 1 raised ValueError: bad batch") == 1
    (run,) = project.runs()
    first, *others = run["findings"]
    assert (run["state"], first["id"], first["node"]) == ("failed", "rank-failed", "n2")
    assert 'train.py", line' in first["evidence"] and "shim.py" not in first["evidence"]
    assert all(finding["severity"] == "info" for finding in others)
    assert "death signal" not in lab.rankdeck("logs").stdout
    assert json.loads(lab.rankdeck("explain", "train", "--json").stdout)["findings"][0] == first
    project.await_nothing_left()


def test_a_run_outlives_its_operator_and_is_found_through_an_edited_config(lab):
    project = Project(lab)
    running = lab.rankdeck_process("run")
    project.await_training()
    running.kill()
    project.config["nodes"] = {f"new-{host.name}": {"host": host.name} for host in lab.hosts}
    project.config["jobs"] = {"other": {"command": "other.py"}}
    project.save()
    lab.operator.run("rm", "-rf", ".cache", ".local")
    order(lab["n3"], "print('still here')")
    project.await_log(lab["n3"], "still here")
    assert [run["state"] for run in project.runs()] == ["running"]
    assert "n3 2 | still here" in lab.rankdeck("logs", check=True).stdout
    assert lab.rankdeck("stop", "train").returncode == 0
    assert not any(map(ranks, lab.hosts))
    assert [run["state"] for run in project.runs()] == ["stopped"]


def test_ctrl_c_stops_in_run_and_only_leaves_in_attach_and_logs(lab):
    project = Project(lab)
    running = lab.rankdeck_process("run")
    project.await_training()
    for command in (["attach"], ["logs", "-f"]):
        watching = lab.rankdeck_process(*command)
        read_until(watching, "training")
        watching.send_signal(signal.SIGINT)
        assert watching.wait(60) == 0
        assert "Traceback" not in watching.stdout.read()
    assert all(map(ranks, lab.hosts))
    running.send_signal(signal.SIGINT)
    assert running.wait(60) == 130
    assert not any(map(ranks, lab.hosts))
    assert [run["state"] for run in project.runs()] == ["stopped"]


def test_ctrl_c_stops_the_run_although_it_also_ends_the_program_that_reads_the_output(make_lab):
    """As in `rankdeck run 2>&1 | tee log`."""
    lab = make_lab(1)
    Project(lab)
    running = lab.rankdeck_process("run")
    read_until(running, "| training")
    running.stdout.close()
    running.send_signal(signal.SIGINT)
    assert (running.wait(60), ranks(lab["n1"])) == (130, [])


def test_a_run_whose_output_cannot_be_written_trains_on_and_says_so(make_lab):
    lab = make_lab(1)
    Project(lab)
    with open("/dev/full", "w") as full:
        running = lab.rankdeck_process("run", stdout=full, stderr=subprocess.PIPE)
    said = running.communicate(timeout=60)[1]
    assert running.returncode == 1 and "Traceback" not in said
    assert "No space left" in said and "`rankdeck attach " in said and ranks(lab["n1"])


@pytest.mark.slow
def test_an_ended_run_may_be_deleted_on_any_node(make_lab):
    lab = make_lab(2)
    project = Project(lab, min_nodes=1)
    run = project.start()
    lab.rankdeck("stop", check=True)
    delete = f"rm -rf ~/.local/state/rankdeck/project/runs/{run}.*"
    lab["n1"].run("sh", "-c", delete)
    assert [(seen["state"], seen["unseen"]) for seen in project.runs()] == [("stopped", [])]
    logs = lab.rankdeck("logs", check=True)
    assert "n2 1 | training" in logs.stdout and "n1 has no log of this run" in logs.stderr
    new = lab.rankdeck("restart", check=True).stdout.strip()
    lab.rankdeck("exec", "--", delete, check=True)
    assert [seen["id"] for seen in project.runs()] == [new]


def test_stop_gives_grace_then_leaves_nothing_and_touches_nothing_else(lab):
    project = Project(lab, stop_grace=2)
    project.config["jobs"]["side"] = {"command": "side.py", "launcher": "env"}
    lab.project({"side.py": PLAIN.replace("    obey()\n", "")})
    project.save()
    project.start("side")
    project.start("train")
    bystander = lab["n1"].popen("python3", "-c", "import time; time.sleep(600)", "train.py")
    stubborn = "trap '' TERM HUP; (exec env -i setsid sleep 601) &"
    order(lab["n1"], f"signal.signal(signal.SIGTERM, signal.SIG_IGN); os.system({stubborn!r}); print('set')")
    order(
        lab["n2"], "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), print('saved'), sys.exit())); print('set')"
    )
    for host in lab.hosts[:2]:
        project.await_log(host, "|set")
    wait_until(lambda: processes(lab["n1"], "sleep 601"))
    assert lab.rankdeck("stop", "train").returncode == 0
    assert "saved" in project.log(lab["n2"])
    assert not processes(lab["n1"], "sleep 601")
    assert [process.pid for host in lab.hosts for process in ranks(host)] == [bystander.pid]
    assert [(run["job"], run["state"]) for run in project.runs()] == [("train", "stopped"), ("side", "running")]


@pytest.mark.slow
def test_stop_names_an_unreachable_node_which_cleans_up_when_it_is_back(lab):
    project = Project(lab)
    project.start()
    lab["n3"].cut()
    result = lab.rankdeck("stop")
    assert result.returncode == 1 and "n3 cannot be reached" in result.stderr
    assert ranks(lab["n3"]) and not ranks(lab["n1"])
    lab["n3"].mend()
    project.await_nothing_left()
    assert project.record(lab["n3"])["outcome"] == "stopped"


def test_of_two_operators_one_starts_the_job_and_the_other_is_told_what_to_do(lab):
    project = Project(lab)
    operators = [lab.rankdeck_process("run", "--detach") for _ in range(2)]
    assert sorted(operator.wait(120) for operator in operators) == [0, 1]
    refused = next(operator for operator in operators if operator.returncode).stdout.read()
    assert "already running" in refused and "rankdeck restart train" in refused
    project.await_training()
    assert [len(ranks(host)) for host in lab.hosts] == [1, 1, 1]
    assert len(project.runs()) == 1


def test_a_launch_that_fails_on_one_node_leaves_nothing_on_any(lab):
    lab["n3"].write("broken/torch/__init__.py", "raise ImportError('libcudnn.so.9: cannot open shared object file')")
    project = Project(lab, DDP, {"n1": {}, "n2": {}, "n3": {"env": {"PYTHONPATH": "/home/ops/broken"}}})
    result = lab.rankdeck("run", "--force")
    assert result.returncode == 1
    assert "launch-failed on n3" in result.stderr and "libcudnn" in result.stderr
    project.await_nothing_left()
    assert not [path for host in lab.hosts for path in host.home.glob(".local/state/rankdeck/*/runs/*")]


def test_force_cannot_skip_hearing_the_other_keepers(lab):
    project = Project(lab)
    lab["n2"].firewall(
        "table inet f { chain input { type filter hook input priority 0; policy drop; "
        "iif lo accept; ct state established accept; tcp dport { 22, 29500 } accept; }; }"
    )
    result = lab.rankdeck("run", "--force")
    assert result.returncode == 1
    assert "ephemeral-ports-blocked on n2" in result.stderr and "--force cannot skip" in result.stderr
    project.await_nothing_left()


def test_keepers_leave_when_the_operator_is_killed_before_the_go(lab):
    lab["n3"].write("slow/torch/__init__.py", "import time; time.sleep(600)")
    project = Project(lab, DDP, {"n3": {"env": {"PYTHONPATH": "/home/ops/slow"}}})
    running = lab.rankdeck_process("run")
    wait_until(lambda: processes(lab["n3"], "rankdeck-waiting-python"))
    running.kill()
    project.await_nothing_left()
    assert project.runs() == []


def test_a_stop_during_prepare_ends_the_launch(lab):
    lab["n3"].write("slow/torch/__init__.py", "import time; time.sleep(600)")
    project = Project(lab, DDP, {"n3": {"env": {"PYTHONPATH": "/home/ops/slow"}}})
    running = lab.rankdeck_process("run")
    wait_until(lambda: processes(lab["n3"], "rankdeck-waiting-python"))
    lab.rankdeck("stop", check=True)
    assert running.wait(60) == 1
    project.await_nothing_left()


def test_logs_stay_whole_and_harm_nothing(lab):
    script = """
import os, sys
out = sys.stdout.buffer
if os.environ["RANK"] == "1":
    out.write(b"bad \\xff\\xfe bytes\\n\\x1b[31mred\\x1b[0m \\x1b]0;title\\x07[rank0]: [/b]\\r\\n")
    out.write(b"".join(b"\\r%d%%" % done for done in range(101)) + b"\\n")
    out.write(b"".join(b"line %d\\n" % number for number in range(50000)) + b"x" * 200000 + b"\\nno newline")
"""
    project = Project(lab, script, launcher="env")
    assert lab.rankdeck("run").returncode == 0
    lines = [line.partition(" | ")[2] for line in lab.rankdeck("logs", "--rank", "1").stdout.split("\n")[:-1]]
    assert lines[:3] == ["bad \ufffd\ufffd bytes", "red [rank0]: [/b]", "100%"]
    assert lines[3:50003] == [f"line {number}" for number in range(50000)]
    assert "".join(lines[50003:]) == "x" * 200000 + "no newline"
    assert "\x1b[31mred" in project.log(lab["n2"]) and "~57%" in project.log(lab["n2"])
    assert lab.rankdeck("logs", "--node", "n1").stdout == ""
    assert "Did you mean `n2`" in lab.rankdeck("logs", "--node", "n22").stderr


def test_secrets_reach_the_ranks_and_nothing_else(lab):
    script = "import os, time; print(len(os.environ['HF_TOKEN']), len(os.environ['API_KEY'])); time.sleep(600)"
    project = Project(lab, script, launcher="env", pass_env=["HF_TOKEN"], env={"API_KEY": "hush-key"})
    secret = {"HF_TOKEN": "hush-token"}
    dry = lab.rankdeck("run", "--dry-run", env=secret, check=True)
    assert "HF_TOKEN" in dry.stdout and "hush" not in dry.stdout + dry.stderr
    lab.rankdeck("run", "--detach", env=secret, check=True)
    project.await_log(lab["n2"], "|10 8")
    assert not processes(lab["n2"], "hush")
    state = lab["n2"].home / ".local/state/rankdeck"
    for path in [state, *state.rglob("*")]:
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077 or path.is_socket(), path
    visible = [path.read_text() for path in state.rglob("*") if path.is_file()]
    visible += [str(process.info["environ"]) for process in processes(lab["n2"], "keeper.main")]
    visible += [str(process.info["cmdline"]) for process in lab["n2"].processes()]
    assert not re.search("[0-9a-f]{64}", "".join(visible)), "the run's key"
    assert not [path for path in lab["n2"].home.rglob("*") if path.is_file() and b"hush" in path.read_bytes()]


def test_dry_run_prints_each_nodes_command_and_starts_nothing(lab):
    project = Project(lab, DDP, {"n1": {"nproc": 2}, "n2": {}})
    printed = lab.rankdeck("run", "--dry-run", "--", "a b", check=True).stdout
    second = printed.partition("# n2: ranks 2 of 3")[2]
    assert "export GLOO_SOCKET_IFNAME=eth0" in second and "export NCCL_SOCKET_IFNAME==eth0" in second
    assert f"--nnodes=2 --nproc-per-node=1 --node-rank=1 --master-addr={lab['n1'].address}" in second
    assert second.rstrip().endswith("--max-restarts=0 -- train.py 'a b'")
    assert project.runs() == []


def test_two_jobs_on_one_gpu_get_a_warning(make_lab):
    lab = make_lab(1)
    lab["n1"].gpus("desktop")
    project = Project(lab)
    project.config["jobs"]["second"] = project.config["jobs"]["train"]
    project.save()
    project.start("train")
    assert "warning gpu-shared on n1: train is training" in lab.rankdeck("run", "second", "-d", check=True).stderr


def test_any_program_runs_with_the_env_launcher(lab):
    said = "echo $RANK/$WORLD_SIZE $LOCAL_RANK $NODE_RANK $MASTER_ADDR:$MASTER_PORT; exit $0"
    project = Project(lab, nodes={"n1": {}, "n2": {"nproc": 2}}, command=["sh", "-c", said])
    printed = lab.rankdeck("run", "--", "0", check=True).stdout
    master = f"{lab['n1'].address}:29500"
    expected = [f"n1 0 | 0/3 0 0 {master}", f"n2 1 | 1/3 0 1 {master}", f"n2 2 | 2/3 1 1 {master}"]
    assert sorted(printed.splitlines()) == expected
    assert lab.rankdeck("run", "--", "7").returncode == 1
    assert "exited with status 7" in project.runs()[0]["findings"][0]["summary"]


def test_a_run_shows_as_saving_while_a_rank_says_so(make_lab):
    lab = make_lab(1)
    project = Project(lab)
    project.start()
    for active, shown in ((True, "saving"), (False, "running")):
        event = json.dumps({"event": "saving", "active": active})
        order(lab["n1"], f"print({event!r}, file=open(os.environ['RANKDECK_EVENTS'], 'w'), flush=True)")
        wait_until(lambda shown=shown: f"  {shown}  " in lab.rankdeck("runs").stdout, what=shown)
