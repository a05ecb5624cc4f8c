from types import SimpleNamespace

import pytest

from rankdeck.runner.config import load_config
from rankdeck.runner.enrol.adopt import adopt
from rankdeck.runner.enrol.importers.tables import Additions


@pytest.fixture
def imported(tmp_path):
    """Imports a text into a new cluster.toml, or onto `existing`, and reads that back."""
    path = tmp_path / "cluster.toml"

    def run(text, existing=None, source="input", **given):
        path.unlink(missing_ok=True)
        if existing:
            path.write_text(existing)
        notes = []
        adopt(text, source, path, Additions(**given), notes.append)
        config = load_config(path)
        return SimpleNamespace(
            nodes=list(config.nodes.values()),
            job=list(config.jobs.values())[-1],
            notes="\n".join(notes),
            text=path.read_text(),
        )

    return run
