from dataclasses import replace
from types import SimpleNamespace

import pytest

from rankdeck.runner.doctor.guards import broken_script
from tests.runner.doctor.recorded import case, node


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("source", "version", "container", "broken"),
    [
        ("def (", "3.9.2", None, True),
        ("def (", "3.100.0", None, False),
        ("def (", "3.10.0", "image", False),
        ('"\\d" is 1', "3.10.0", None, False),
        ("x" + ".y" * 100_000, "3.10.0", None, False),
    ],
    ids=["older node", "newer node", "image", "only warnings", "too deep"],
)
def test_a_script_is_broken_only_where_this_python_can_tell(tmp_path, source, version, container, broken):
    (tmp_path / "train.py").write_text(source)
    subject = node("a", spec={"container": container})
    state = replace(subject.state, python=replace(subject.state.python, version=version))
    cluster = SimpleNamespace(config=SimpleNamespace(root=tmp_path), nodes={"a": state})
    assert bool(broken_script(cluster, case(subject).spec)) == broken
