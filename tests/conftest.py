"""Fixtures and settings for every test."""

import contextlib
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.lab import Lab, missing_requirement

_patient = settings(
    deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture]
)
settings.register_profile("quick", _patient, derandomize=True, max_examples=15)
settings.register_profile("usual", _patient, derandomize=True, max_examples=60)
settings.register_profile("fuzz", _patient, derandomize=False, max_examples=5000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "usual"))

# No test needs the Hub, but on some processors bitsandbytes asks it for a kernel.
os.environ["HF_HUB_OFFLINE"] = "1"

# `make test &` and nohup start us with these ignored, and every command under test would inherit that.
# A handler that does nothing has the same effect here, and is not inherited.
for _signal in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(_signal) == signal.SIG_IGN:
        signal.signal(_signal, lambda *_: None)


@contextlib.contextmanager
def _user_folders_in(folder):
    with pytest.MonkeyPatch.context() as patch:
        for kind in ("STATE", "CACHE", "CONFIG", "DATA"):
            patch.setenv(f"XDG_{kind}_HOME", str(folder / kind.lower()))
        patch.delenv("SSH_AUTH_SOCK", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _private_folders_for_shared_fixtures(tmp_path_factory):
    with _user_folders_in(tmp_path_factory.mktemp("user")):
        yield


@pytest.fixture(autouse=True)
def _private_folders(tmp_path_factory):
    """No test reads or writes the real user's state, or another test's."""
    with _user_folders_in(tmp_path_factory.mktemp("user")):
        yield


@pytest.fixture(scope="session")
def needs_lab():
    """For fixtures of wider scope that make a Lab themselves."""
    if reason := missing_requirement():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def make_lab(needs_lab):
    with contextlib.ExitStack() as labs:
        yield lambda count, **options: labs.enter_context(Lab(count, **options))


@pytest.fixture
def lab(make_lab):
    return make_lab(3)
