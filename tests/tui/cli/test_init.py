"""`rankdeck init` and `add` against real sshd."""

import os
import pty
import select
import stat
import subprocess

import pytest

from rankdeck.runner.config import load_config

PASSWORD = "correct horse"


def only_a_password(lab, host):
    """A machine that the operator has never seen."""
    host.write(".ssh/authorized_keys", "# no newline at the end", 0o600)
    host.password(PASSWORD)
    host.sshd("PasswordAuthentication yes")
    lab.operator.write(".ssh/known_hosts", "")


def test_init_writes_what_it_reaches_and_add_appends(make_lab):
    lab = make_lab(2)
    lab["n1"].gpus("desktop")
    path = lab.project({"train.py": ""}) / "cluster.toml"

    done = lab.rankdeck("init", "--no-doctor", "local", f"ops@{lab['n1'].address}", "n2:2200")
    assert done.returncode == 1
    assert "n2:2200 is left out" in done.stderr and "RTX 5070 Ti" in done.stderr
    config = load_config(path)
    assert [(n.name, n.local, n.host, n.python) for n in config.nodes.values()] == [
        ("op", True, None, None),
        ("n1", False, f"ops@{lab['n1'].address}", None),
    ]
    assert config.job().command == ("train.py",)

    before = b"# mine\n" + path.read_bytes()
    path.write_bytes(before)
    assert lab.rankdeck("init", "n2").returncode == 2
    assert lab.rankdeck("add", "local").returncode == 2
    assert lab.rankdeck("add", "n2:2200").returncode == 1
    assert path.read_bytes() == before
    assert lab.rankdeck("add", "n2", "--name", "attic", "--no-doctor").returncode == 0
    assert path.read_bytes() == before + b'\n[nodes.attic]\nhost = "n2"\n'


def test_flags_answer_every_question_and_the_verdict_points_to_setup(make_lab):
    lab = make_lab(1)
    only_a_password(lab, lab["n1"])
    for key in (lab.operator.home / ".ssh").glob("id_*"):
        key.unlink()
    project = lab.project({"go.py": "import peft\n", "requirements.txt": "peft\n"})

    refused = lab.rankdeck("init", "n1", "--password-stdin", input=PASSWORD)
    assert refused.returncode == 1 and "--accept-new-host-keys" in refused.stderr
    assert not (project / "cluster.toml").exists()

    flags = ["--accept-new-host-keys", "--password-stdin", "--install-key", "--name", "home", "--command", "go.py 1"]
    done = lab.rankdeck("init", "n1", *flags, input=f"{PASSWORD}\n")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Next: rankdeck setup" in done.stdout
    assert PASSWORD not in done.stdout + done.stderr + (project / "cluster.toml").read_text()
    config = load_config(project / "cluster.toml")
    assert (config.name, config.job().command) == ("home", ("go.py", "1"))
    assert stat.S_IMODE((lab.operator.home / ".ssh/id_ed25519").stat().st_mode) == 0o600
    assert lab.operator.run("ssh", "-o", "BatchMode=yes", "n1", "hostname").stdout == "n1\n"


def test_no_key_is_installed_without_consent_and_a_wrong_password_is_tried_once(make_lab):
    lab = make_lab(1)
    host = lab["n1"]
    only_a_password(lab, host)
    lab.project({"notes.txt": ""})
    argv = ("init", "n1", "--accept-new-host-keys", "--password-env", "WORD", "--no-doctor")

    assert lab.rankdeck(*argv).returncode == 2
    assert lab.rankdeck(*argv, env={"WORD": "wrong"}).returncode == 1
    assert host.sshd_log.read_text().count("Failed password") == 1
    assert lab.rankdeck(*argv, env={"WORD": PASSWORD}).returncode == 0
    assert (host.home / ".ssh/authorized_keys").read_text() == "# no newline at the end"


@pytest.mark.slow
def test_a_person_is_asked_each_question_once(make_lab):
    lab = make_lab(1)
    only_a_password(lab, lab["n1"])
    project = lab.project({"train_a.py": "", "train_b.py": ""})
    ours, theirs = pty.openpty()
    command = ("setsid", "--ctty", "--wait", lab.operator_python, "-m", "rankdeck.tui", "init", lab["n1"].address)
    process = lab.operator.popen(*command, cwd="/home/ops/project", stdin=theirs, stdout=subprocess.PIPE)
    shown = b""
    answers = {b"Which should the job run?": "3", b"from 1 to 2": "2", b"Trust it?": "y", b"Password for": PASSWORD}
    for question, answer in (*answers.items(), (b"Install your public key", "y")):
        while question not in shown:
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096)
        os.write(ours, f"{answer}\n".encode())
    output = process.communicate(timeout=120)[0]
    os.close(ours)
    os.close(theirs)
    assert process.returncode == 0 and "now lets your key in" in output
    assert PASSWORD.encode() not in shown
    assert load_config(project / "cluster.toml").job().command == ("train_b.py",)


def test_without_a_terminal_several_scripts_make_no_job(make_lab):
    lab = make_lab(1)
    project = lab.project({"train_a.py": "", "train_b.py": ""})
    result = lab.rankdeck("init", "n1", "--no-doctor", check=True)
    assert "train_a.py, train_b.py could each be" in result.stdout + result.stderr
    assert not load_config(project / "cluster.toml").jobs
