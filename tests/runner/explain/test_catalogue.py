import re

import pytest

from rankdeck.runner.explain.catalogue import CAUSES, WAYS_MET, read_causes
from rankdeck.runner.explain.messages import MESSAGES
from scripts.troubleshooting_page import PAGE, page


def test_every_entry_is_complete():
    for cause in CAUSES.values():
        assert re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", cause.id)
        assert cause.title and cause.what and cause.fix and cause.met in WAYS_MET, cause.id


def test_causes_that_share_a_message_say_how_to_tell_them_apart():
    assert not MESSAGES.keys() & CAUSES.keys()
    shared = {name for m in MESSAGES.values() if len(m.candidates) > 1 for name in m.candidates}
    assert [name for name in shared - {"rank-failed"} if not CAUSES[name].tell] == []


def test_an_id_cannot_be_defined_twice(tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.toml").write_text('topic = "T"\n[x]\ntitle="t"\nwhat="w"\nfix="f"\nmet="run"\n')
    with pytest.raises(ValueError, match=r"b\.toml: x is already"):
        read_causes(tmp_path)


def test_the_troubleshooting_page_is_current():
    text = PAGE.read_text(encoding="utf-8")
    assert text == page(), "run: python scripts/troubleshooting_page.py"
    assert sorted(re.findall(r"^### (.+)", text, re.MULTILINE)) == sorted(CAUSES)
