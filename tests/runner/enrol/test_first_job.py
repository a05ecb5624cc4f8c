import pytest

from rankdeck.runner.enrol.first_job import TRAINER_COMMAND, first_command, training_scripts

DDP = "dist.init_process_group('gloo')"


@pytest.mark.parametrize(
    ("files", "command"),
    [
        ({}, TRAINER_COMMAND),
        ({"utils.py": "", "constraints.py": ""}, TRAINER_COMMAND),
        ({"train.py": "", "train_old.py": ""}, "train.py"),
        ({"train.py": "", "train_ddp.py": DDP}, "train_ddp.py"),
        ({"src/my main.py": DDP, "test_ddp.py": DDP}, "'src/my main.py'"),
        ({"train_a.py": DDP, "train_b.py": DDP}, None),
    ],
)
def test_only_an_evident_script_becomes_the_job(tmp_path, files, command):
    (tmp_path / "src").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert first_command(training_scripts(tmp_path))[0] == command
