import os
import stat

import pytest

from rankdeck.runner.agent.base.files import whole_file, write_whole


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), whole_file(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == ["file"] and path.read_bytes() == b"old"


def test_a_new_file_gets_its_mode_and_a_replaced_one_keeps_its_own(tmp_path):
    write_whole(path := tmp_path / "file", b"one", mode=0o600)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o664)
    write_whole(path, b"two", durable=True, mode=0o600)
    assert stat.S_IMODE(path.stat().st_mode) == 0o664 and path.read_bytes() == b"two"
