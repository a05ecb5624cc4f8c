"""`rankdeck sync` and `rankdeck pull` over SSH."""

import os

import pytest

from tests.end_to_end.podman import give_podman
from tests.lab import wait_until

NODES = '[nodes.n1]\n[nodes.n2]\nworkdir = "~/final project"\n'


def test_there_and_back_while_a_node_is_down(lab):
    odd = os.fsdecode(b"caf\xe9.txt")
    config = NODES + '[nodes.n3]\nhost = "n3:2222"\n[nodes.op]\nworkdir = "~/project"\n'
    project = lab.project({"cluster.toml": config, "train.py": "ours", odd: "odd"})
    lab["n2"].write("final project/train.py", "theirs")
    result = lab.rankdeck("sync")
    assert result.returncode == 1
    assert result.stdout.splitlines() == [
        "n1: 2 files updated",
        "n2: 1 file updated, 1 file left alone",
        "op: uses the project folder itself",
    ]
    assert "n3 is unreachable" in result.stderr
    assert "error code-differs on n2: train.py" in result.stderr
    assert set(os.listdir(lab["n1"].home / "rankdeck/project")) == {".rankdeck", "train.py", odd}
    assert not (project / ".rankdeck/manifest.json").exists()

    result = lab.rankdeck("pull", "--nodes", "n1,n2,op", check=True)
    assert result.stdout.splitlines() == [
        "n1: nothing to fetch",
        "n2: 1 file (6 B) fetched into /home/ops/project/pulled/n2",
        "op: nothing to fetch; it uses the project folder itself",
    ]
    assert (project / "pulled/n2/train.py").read_text() == "theirs"
    result = lab.rankdeck("pull", "typo", "--nodes", "n1,n2")
    assert (result.returncode, "No node has typo" in result.stderr) == (1, True)

    assert "backups" in lab.rankdeck("sync", "--overwrite", "--nodes", "n2", check=True).stdout
    assert (lab["n2"].home / "final project/train.py").read_text() == "ours"
    assert not (lab["n2"].home / "final project/pulled").exists()


def test_a_node_without_room_is_refused_before_copying(make_lab):
    lab = make_lab(1)
    lab["n1"].root("sh", "-c", "mkdir /tmp/small && mount -t tmpfs -o size=8m tmpfs /tmp/small")
    project = lab.project({"cluster.toml": '[nodes.n1]\nworkdir = "/tmp/small/p"\n', "a.py": "", "data/big": ""})
    os.truncate(project / "data/big", 600 << 20)
    result = lab.rankdeck("sync")
    assert result.returncode == 1
    assert "There is no room in /tmp/small/p: 601.0 MiB are needed" in result.stderr
    assert "600.0 MiB  data/big" in result.stderr
    assert 'exclude = ["/data/"]' in result.stderr
    assert os.listdir(lab["n1"].inside("/tmp/small/p")) == [".rankdeck"]
    assert os.listdir(lab["n1"].inside("/tmp/small/p/.rankdeck/objects")) == []


def test_a_folder_on_another_disk_and_an_unreadable_file(make_lab):
    lab = make_lab(1)
    project = lab.project({"cluster.toml": "[nodes.n1]\n", "data/x": "1", "secret": ""})
    lab["n1"].run("mkdir", "-p", "rankdeck/project/data")
    lab["n1"].root("mount", "-t", "tmpfs", "tmpfs", "/home/ops/rankdeck/project/data")
    (project / "secret").chmod(0)
    result = lab.rankdeck("sync")
    assert result.returncode == 1
    assert "Cannot read /home/ops/project/secret: Permission denied" in result.stderr
    (project / "secret").unlink()
    (project / "roots").mkdir(mode=0o700)
    assert "Cannot read /home/ops/project/roots/" in lab.rankdeck("sync").stderr
    lab.project({"local.toml": "[nodes.here]\nlocal = true\n"})
    lab.rankdeck("sync", "-c", "local.toml", check=True)
    (project / "roots").rmdir()
    lab.rankdeck("sync", check=True)
    assert lab["n1"].run("sh", "-c", "cd rankdeck/project/data; ls -A; cat x").stdout == "x\n1"


def test_a_killed_copy_leaves_no_half_file_and_the_next_carries_on(make_lab):
    lab, data = make_lab(1), os.urandom(8 << 20)
    lab.project({"cluster.toml": "[nodes.n1]\n", "big": data})
    workdir = lab["n1"].home / "rankdeck/project"
    lab.operator.rate("16mbit")
    with lab.rankdeck_process("sync") as process:
        wait_until(lambda: any(part.stat().st_size for part in workdir.glob(".rankdeck/objects/*.part")))
        process.kill()
    lab.operator.rate(None)
    assert os.listdir(workdir) == [".rankdeck"]
    assert "carrying on after" in lab.rankdeck("sync", check=True).stderr
    assert (workdir / "big").read_bytes() == data


def test_a_run_in_the_folder_is_warned_of_but_not_by_its_own_restart(make_lab):
    lab = make_lab(1)
    script = "import time\nopen('started', 'a').write('{}')\ntime.sleep(600)\n"
    config = f'[nodes.n1]\npython = "{lab.python}"\n[jobs.long]\ncommand = "train.py"\nlauncher = "env"\n'
    lab.project({"cluster.toml": config, "train.py": script.format(1)})
    started = lab["n1"].home / "rankdeck/project/started"
    assert "folder-in-use" not in lab.rankdeck("run", "--detach", check=True).stderr
    wait_until(started.exists)
    lab.project({"notes.txt": ""})
    assert "warning folder-in-use on n1" in lab.rankdeck("sync", check=True).stderr
    lab.project({"train.py": script.format(2)})
    assert "folder-in-use" not in lab.rankdeck("restart", check=True).stderr
    wait_until(lambda: started.read_text() == "12")


def test_data_that_git_ignores_is_named_as_the_cause_and_then_sent_as_an_input(make_lab):
    lab = make_lab(1)
    config = f'[nodes.n1]\npython = "{lab.python}"\n[jobs.t]\ncommand = "train.py"\nlauncher = "env"\n'
    script = "import os\nprint('read', open(os.path.join('data/s', 'train.bin')).read())\n"
    script += "print('read', open(os.path.expanduser('~/sets/a')).read())\n"
    data = {"data/s/prepare.py": "", "data/s/train.bin": "tokens", ".gitignore": "*.bin"}
    lab.project({"cluster.toml": config, "train.py": script, **data})
    lab["op"].write("sets/a", "images")
    result = lab.rankdeck("run")
    said = " ".join((result.stdout + result.stderr).split())
    for severity in ("warning input-not-sent:", "error input-not-sent on n1:"):
        assert f"{severity} data/s/train.bin is on this machine, but is not sent to the nodes: git ignores it" in said
    assert 'inputs = ["data/s/"]' in said and "rankdeck sync" not in said
    assert "input-not-sent" in lab.rankdeck("explain").stdout.splitlines()[0]

    lab.project({"cluster.toml": config + 'inputs = ["data/s/", "~/sets"]\n'})
    result = lab.rankdeck("run", check=True)
    assert "read tokens" in result.stdout and "read images" in result.stdout
    assert "warning" not in result.stderr
    assert os.listdir(lab["n1"].home / "sets") == ["a"]


@pytest.mark.slow
def test_a_container_sees_the_inputs(make_lab):
    lab = make_lab(1)
    give_podman(lab, lab["n1"])
    config = f'[nodes.n1]\npython = "{lab.python}"\ncontainer = "localhost/trainer"\n'
    config += '[jobs.t]\ncommand = "train.py"\nlauncher = "env"\ninputs = ["~/sets/a", "hf:o/m"]\n'
    script = "import os\nassert os.path.exists('/marker')\n"
    script += "print(open('/home/ops/sets/a').read(), open(os.environ['HF_HUB_CACHE'] + '/models--o--m/w').read())"
    lab.project({"cluster.toml": config, "train.py": script})
    lab["op"].write("sets/a", "images")
    lab["op"].write(".cache/huggingface/hub/models--o--m/w", "weights")
    assert "images weights" in lab.rankdeck("run", check=True).stdout


def test_an_input_on_another_disk_and_one_that_cannot_be_written(make_lab):
    lab = make_lab(1)
    config = '[nodes.n1]\n[jobs.t]\ncommand = "a.py"\ninputs = ["~/disk/sets/a"]\n'
    lab.project({"cluster.toml": config, "a.py": ""})
    lab["op"].write("disk/sets/a/x", "1")
    lab["n1"].run("mkdir", "disk")
    lab["n1"].root("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/home/ops/disk")
    result = lab.rankdeck("sync")
    assert result.returncode == 1
    assert "~/disk/sets/a could not be sent to n1: Permission denied" in result.stderr
    lab["n1"].root("chmod", "777", "/home/ops/disk")
    lab.rankdeck("sync", check=True)
    assert lab["n1"].run("ls", "-A", "disk", "disk/sets/a").stdout.split() == [
        *("disk:", ".rankdeck", "sets"),
        *("disk/sets/a:", "x"),
    ]
