from tests.end_to_end.conftest import make_lab  # noqa: F401
