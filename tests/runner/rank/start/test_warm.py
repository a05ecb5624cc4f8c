"""A rank that was forked from the waiting Python sees what a fresh one does."""

import json
import random

import psutil
import pytest

from rankdeck.runner.rank.start.leading_imports import leading_imports
from tests.lab import wait_until

# A package that says in which process it was imported. Made-up packages take the names of listed ones.
MARK = """
import atexit, os, signal, sys, warnings
PID, FLAVOUR, VERSION = os.getpid(), os.environ.get("FLAVOUR"), 1
print("mark is imported")
warnings.warn("mark is old")
os.environ["SET_BY_MARK"] = "1"
signal.signal(signal.SIGUSR1, print)
atexit.register(print, "mark leaves")
"""
OBSERVER = """
'''A docstring.'''
import atexit, gc, json, multiprocessing, os, random, resource, signal, sys, threading
import sklearn as mark
import numpy, psutil, torch
from torch.utils.data import DataLoader
import helper

class Rows:
    def __len__(self): return 2
    def __getitem__(self, index): return helper.WORD

if __name__ == "__main__":
    me = psutil.Process()
    atexit.register(print, "script leaves")
    print("seen", json.dumps({
        "argv": sys.argv, "path": sys.path, "main": sorted(vars(sys.modules["__main__"])), "file": __file__,
        "cwd": os.getcwd(), "flags": str(sys.flags), "ps": me.cmdline(), "ps_rank": me.environ()["RANK"],
        "environ": {name: value for name, value in os.environ.items()
                    if not name.startswith(("RANKDECK_", "MASTER_PORT", "TORCHELASTIC_RUN", "TORCHELASTIC_ERROR"))},
        "signals": [str(signal.getsignal(number)) for number in range(1, 32)], "timer": signal.getitimer(0),
        "blocked": list(signal.pthread_sigmask(0, [])), "wakeup": signal.set_wakeup_fd(-1),
        "descriptors": me.num_fds(), "stdin": sys.stdin.read(), "seekable": sys.stdout.seekable(),
        "leader": os.getsid(0) == os.getpid(), "files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "threads": [threading.active_count(), torch.get_num_threads()], "gc": gc.isenabled(),
        "finders": len(sys.meta_path), "types": [str(type(os.environ)), str(type(sys.argv))],
        "sum": torch.ones(1 << 20).sum().item(), "flavour": mark.FLAVOUR,
        "rows": [list(DataLoader(Rows(), num_workers=1, multiprocessing_context=way))
                 for way in (("fork", "spawn") if os.environ["RANK"] == "0" else ())],
    }))
    key = multiprocessing.current_process().authkey.hex()
    numbers = [random.random(), numpy.random.rand(), torch.rand(1).item(), key]
    print("drawn", json.dumps([mark.PID != os.getpid(), *numbers]))
"""
SHORT = """
import os, sys, time
{imports}
print("is", "warm" if mark.PID != os.getpid() else "fresh", {shown})
"""


@pytest.fixture(autouse=True)
def _mark(local):
    local.install(sklearn=MARK)


@pytest.mark.torch
def test_a_script_observes_the_same_both_ways(local):
    (local.folder / "helper.py").write_text("WORD = 'mine'")
    seen, printed, drawn = {}, {}, {}
    for warm in (True, False):
        local.write(OBSERVER, nproc=2, env={"FLAVOUR": "mint"}, launcher="torchrun", warm=warm)
        result = local.rankdeck("run", "--", "--x", "$$")
        assert result.returncode == 0, result.stdout + result.stderr
        lines = [line.split(" ", 3) for line in result.stdout.splitlines() if not line.startswith("a -")]
        seen[warm] = {rank: json.loads(text[5:]) for _, rank, _, text in lines if text.startswith("seen ")}
        drawn[warm] = [json.loads(text[6:]) for _, _, _, text in lines if text.startswith("drawn ")]
        printed[warm] = [text for _, rank, _, text in lines if rank == "1" and not text.startswith(("seen", "drawn"))]
        assert [each[0] for each in drawn[warm]] == [warm, warm]
    for rank in "01":
        assert seen[True][rank] == seen[False][rank]
    assert printed[True] == printed[False] and printed[True][-2:] == ["script leaves", "mark leaves"]
    assert all(one != other for one, other in zip(drawn[True][0][1:], drawn[True][1][1:], strict=True))


def test_a_file_that_the_script_leaves_open_in_an_imported_class_is_written_out(local):
    local.install(peft="class Log: pass")
    writing = "other.Log.file = open('out.txt', 'w')\nother.Log.file.write('result')"
    local.write(SHORT.format(imports="import sklearn as mark, peft as other", shown="1") + writing)
    assert local.said("run") == ["warm 1"] and (local.folder / "out.txt").read_text() == "result"


@pytest.mark.parametrize(
    ("package", "shown", "expected"),
    [
        ("X = 1", "other.PID != os.getpid()", "warm True"),
        ("F = open('/dev/zero')", "other.PID == os.getpid()", "warm True"),
        ("import threading as t; X = t.Timer(9, int); X.daemon = True; X.start()", "other.X.is_alive()", "warm True"),
        ("import unlisted", "other.unlisted.RANK", "warm 0"),
        ("import on_path", "other.on_path.RANK", "warm 0"),
        ("try: import mine\nexcept ImportError: mine = None", "bool(other.mine)", "fresh True"),
        ("import sys; sys.path.insert(0, '/x')", "sys.path[:2] == ['/x', os.getcwd()]", "warm True"),
        ("import sys; sys.path.append(os.path.dirname(__file__))", "1", "warm 1"),
    ],
    ids=["plain", "descriptor", "thread", "unlisted", "on-path", "beside-script", "path-ahead", "path-twice"],
)
def test_a_listed_package_that_a_fork_would_falsify_is_left_to_the_rank(local, package, shown, expected):
    reads_rank = "import os; RANK = os.environ.get('RANK')"
    local.install(peft=f"import os; PID = os.getpid()\n{package}", unlisted=reads_rank)
    (local.folder / "lib").mkdir()
    for name in ("mine.py", "lib/on_path.py"):
        (local.folder / name).write_text(reads_rank)
    local.write(SHORT.format(imports="import sklearn as mark, peft as other", shown=shown))
    assert local.said("run") == [expected]


def test_an_unlisted_package_is_imported_by_each_rank_of_each_run(local):
    local.install(
        unlisted="import os, random\n"
        "OUT, SETTING, VARIABLES = os.path.abspath('out'), open('setting').read(), dict(os.environ)\n"
        "random.seed(7)"
    )
    (local.folder / "setting").write_text("mine")
    shown = "unlisted.OUT == os.path.abspath('out'), unlisted.SETTING, unlisted.VARIABLES['RANK'], random.randrange(99)"
    local.write(SHORT.format(imports="import random, sklearn as mark, unlisted", shown=shown))
    assert local.said_in_sweep("n=1,2") == [f"warm True mine 0 {random.Random(7).randrange(99)}"] * 2


@pytest.mark.parametrize(
    ("imports", "start_up", "expected"),
    [
        ("os.environ['FLAVOUR'] = 'lime'\nimport sklearn as mark", None, "fresh lime"),
        ("import sklearn as mark", "import os; os.environ['FLAVOUR'] = 'mint'", "fresh mint"),
    ],
)
def test_ranks_start_fresh_where_the_users_code_comes_first(local, imports, start_up, expected):
    local.install(**({"sitecustomize": start_up} if start_up else {}))
    local.write(SHORT.format(imports=imports, shown="mark.FLAVOUR"))
    assert local.said("run") == [expected]


def test_strings_hash_alike_in_warm_and_fresh_ranks_unless_the_job_asks_for_random(local):
    def hashes(**job):
        local.write(SHORT.format(imports="import sklearn as mark", shown="hash('cat')"), nproc=2, **job)
        return [line.split() for line in local.said("run")]

    (how, value), second = hashes()
    assert how == "warm" and second == ["warm", value] and hashes(warm=False) == [["fresh", value]] * 2
    one, other = hashes(env={"PYTHONHASHSEED": "random"})
    assert one[0] == other[0] == "fresh" and one != other


def test_a_restart_takes_it_over_only_while_it_fits(local):
    def script(word, imports="import sklearn as mark"):
        return (
            SHORT.format(imports=imports, shown=f"mark.PID, mark.VERSION, mark.FLAVOUR, {word!r}") + "time.sleep(600)"
        )

    local.write(script("first"))
    assert local.rankdeck("run", "-d").returncode == 0
    _, pid, *_ = local.await_said(1).split()
    local.write(script("edited"))
    local.rankdeck("restart")
    assert local.await_said(2) == f"warm {pid} 1 None edited"
    local.install(sklearn=MARK.replace('"FLAVOUR"), 1', '"FLAVOUR"), 2'))
    local.rankdeck("restart")
    assert local.await_said(3) == f"warm {pid} 2 None edited"
    local.write(script("edited"), env={"FLAVOUR": "mint"})
    local.rankdeck("restart")
    how, other, *rest = local.await_said(4).split()
    assert (how, rest) == ("warm", ["2", "mint", "edited"]) and other != pid
    wait_until(lambda: len(local.waiting_pythons()) == 1)


def test_retries_and_the_next_queued_run_import_nothing_and_draw_other_numbers(local):
    crash = "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    imports = "import sklearn as mark, numpy.random"
    local.write(SHORT.format(imports=imports, shown="mark.PID, numpy.random.rand(), os.getcwd()") + crash, restarts=1)
    hows, pids, numbers, folders = zip(*(line.split() for line in local.said_in_sweep("n=1,2")), strict=True)
    assert (hows, *(len(set(each)) for each in (pids, numbers, folders))) == (("warm",) * 4, 1, 4, 2)


def test_ranks_start_fresh_with_a_note_where_cuda_does_not_start_after_a_fork(local):
    torch = """
import types
version = types.SimpleNamespace(cuda="12.8", hip=None)
def _refuse(): raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
cuda = types.SimpleNamespace(init=_refuse)
"""
    local.install(torch=torch)
    local.write(SHORT.format(imports="import sklearn as mark, torch", shown="1"), env={"CUDA_VISIBLE_DEVICES": "0"})
    result = local.rankdeck("run", "--force")
    assert "is fresh" in result.stdout and "ranks-start-fresh" in result.stderr and "re-initialize" in result.stderr


def test_an_import_that_hangs_ends_with_the_run(local):
    local.install(peft="import time; time.sleep(600)")
    local.write(SHORT.format(imports="import sklearn as mark, peft as other", shown="1"))
    assert local.rankdeck("run", "--queue", "-d").returncode == 0
    wait_until(local.waiting_pythons)


def test_a_look_for_holders_that_the_next_one_interrupts_does_not_hang(local):
    slow_accept = """
import signal, socket
accept = socket.socket.accept
def interrupted(listener):
    socket.socket.accept = accept
    signal.raise_signal(signal.SIGALRM)
    return accept(listener)
socket.socket.accept = interrupted
signal.raise_signal(signal.SIGALRM)
"""
    local.install(peft=slow_accept)
    local.write(SHORT.format(imports="import peft as other, sklearn as mark", shown="1"))
    assert local.said("run") == ["warm 1"]


def test_a_retry_finds_what_has_come_since_the_imports_and_what_they_made(local):
    local.install(peft="import tempfile; FOLDER = tempfile.TemporaryDirectory()")
    first = "if not os.path.exists('lib'): os.mkdir('lib'); open('lib/late.py', 'w'); sys.exit(1)\nimport late"
    local.write(
        SHORT.format(
            imports=f"import sklearn as mark, peft as other\n{first}", shown="os.path.isdir(other.FOLDER.name)"
        ),
        restarts=1,
    )
    assert local.said("run") == ["warm True"]


def test_a_killed_attempt_fails_the_run(local):
    local.write(SHORT.format(imports="import sklearn as mark", shown="os.getppid()") + "time.sleep(600)")
    local.rankdeck("run", "-d")
    parent = psutil.Process(int(local.await_said(1).split()[1]))
    # An orphan's parent would be a process of the machine that runs the tests.
    assert any(parent in each.children(recursive=True) for each in local.waiting_pythons())
    parent.kill()
    assert "forked from was killed" in local.rankdeck("wait").stderr


def test_a_file_that_a_warm_rank_holds_open_is_no_finished_save(local):
    script = """
os.mkdir("out")
with open("out/state.pkl", "w") as unfinished:
    print("half", file=unfinished, flush=True)
    os.mkdir("out/other"), open("out/other/whole.pkl", "w").close()
    time.sleep(600)
"""
    local.write(SHORT.format(imports="import sklearn as mark", shown="1") + script, shared=["out"])
    local.rankdeck("run", "-d")
    (save,) = wait_until(
        lambda: [
            text for path in local.folder.glob(".rankdeck/shared/*/save.json") if "whole" in (text := path.read_text())
        ]
    )
    assert "state.pkl" not in save


def test_each_queued_run_has_the_variables_of_the_shell_that_queued_it(local, monkeypatch):
    wait = "while not os.path.exists(os.environ['GATE']): time.sleep(0.02)"
    local.write(
        SHORT.format(imports="import sklearn as mark", shown="mark.FLAVOUR") + wait,
        env={"GATE": str(local.folder / "go")},
    )
    for flavour in ("mint", "lime"):
        monkeypatch.setenv("FLAVOUR", flavour)
        last = local.rankdeck("run", "--queue", "-d").stdout.strip()
    (local.folder / "go").touch()
    assert local.said("attach", last) == ["warm lime"]


def test_a_killed_waiting_python_costs_only_its_speed(local):
    wait = "while not os.path.exists('go'): time.sleep(0.02)\nsys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    local.write(SHORT.format(imports="import sklearn as mark", shown="1") + wait, restarts=1)
    local.rankdeck("run", "-d")
    local.await_said(1)
    local.waiting_pythons()[0].kill()
    (local.folder / "go").touch()
    assert local.rankdeck("wait").returncode == 0
    assert local.said("logs") == ["warm 1", "fresh 1"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('"""Doc."""\nfrom __future__ import annotations\nN = 1\nimport trl.a as b, os', ("import trl.a", "import os")),
        ("from trl import b as c, d\nprint()\nimport torch", ("from trl import b, d",)),
        ("import trl\ntry:\n    import peft\nexcept ImportError: ...\nimport torch", ("import trl",)),
        ("import trl\nfrom . import b\nimport torch", ("import trl",)),
        ("import trl, wandb, torch", ("import trl",)),
        ("import trl\nimport train\nimport torch", ("import trl",)),
        ("from sklearn.x import train_test_split\nimport torch.testing", ("from sklearn.x import train_test_split",)),
        ("\ufeffimport trl\r\nimport peft\r\n", ("import trl", "import peft")),
        ("import trl\n(", ()),
    ],
)
def test_leading_imports_end_at_the_first_statement_that_could_change_one(tmp_path, source, expected):
    (tmp_path / "train.py").write_text(source)
    assert leading_imports(["train.py"], str(tmp_path)) == leading_imports(["-m", "train"], str(tmp_path)) == expected
