"""torch's own Triton kernels are turned off exactly where a node cannot build them."""

import os

import pytest

from rankdeck.runner.rank.start import launcher


@pytest.mark.parametrize(
    ("files", "given", "expected"),
    [(["gcc", "Python.h"], None, None), (["gcc"], None, "1"), (["Python.h"], None, "1"), ([], "0", "0")],
)
def test_it_takes_both_a_compiler_and_pythons_headers(tmp_path, monkeypatch, files, given, expected):
    for name in files:
        (tmp_path / name).touch(0o755)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)} | ({"TORCH_DISABLE_NATIVE_JIT": given} if given else {}))
    monkeypatch.setattr(launcher.sysconfig, "get_path", lambda *_: str(tmp_path))
    launcher.avoid_missing_compiler()
    assert os.environ.get("TORCH_DISABLE_NATIVE_JIT") == expected
