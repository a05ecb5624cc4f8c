import pytest


@pytest.fixture
def make_lab(make_lab):
    """A keeper's or a queue's crash looks much like its orderly end, so every test here checks for one."""
    labs = []

    def make(count, **options):
        labs.append(make_lab(count, **options))
        return labs[-1]

    yield make
    logs = [path for lab in labs for path in lab.folder.glob("*/home/.local/state/rankdeck/*/runs/*/crash.log")]
    logs += [
        path for lab in labs for path in lab.folder.glob("*/home/.local/state/rankdeck/.machines/*/queue/crash.log")
    ]
    assert not "".join(path.read_text() for path in logs)
