"""The log view's keys, on a log that is too long to stay in memory."""

import pytest

from tests.tui import recorded
from tests.tui.driving import opened
from tests.tui.recorded import NOW, RecordedCluster

pytestmark = pytest.mark.usefixtures("still")
COUNT = 3000


@pytest.fixture
def cluster():
    printed = {
        name: [(NOW + number, rank, f"batch number {number}.") for number in range(COUNT)]
        for rank, name in enumerate(recorded.TRAINING)
    }
    printed["laptop"][40] = (NOW + 40, 1, "[rank1]: ValueError: bad \x1b]0;title\x07label")
    printed["attic"].append((NOW + COUNT, 2, "long " * 40 + "END"))
    return RecordedCluster(
        known=recorded.records(), printed={n: recorded.stored(lines) for n, lines in printed.items()}
    )


async def test_scroll_search_and_first_error(cluster):
    async with opened(cluster=cluster) as screen:
        await screen.press("l")
        await screen.shows("following · 9,001 lines", "number 2999.")
        await screen.press("g")
        await screen.shows("paused · line 1 of 9,001", "desktop 0  batch number 0.")
        await screen.press("e")
        await screen.shows("laptop  1  [rank1]: ValueError: bad label")
        await screen.type("/NUMBER 1\n")
        await screen.tells("No line matches")
        await screen.type("/number 1500.\n")
        await screen.shows("number 1500.")
        view = screen.app.screen.lines
        await screen.press("n", "n")
        await screen.until(lambda: view.marked == 4502)
        await screen.press("n")
        await screen.until(lambda: view.marked == 4500)
        await screen.press("N")
        await screen.until(lambda: view.marked == 4502)
        await screen.press("space")
        await screen.shows("following")
        assert "END" not in screen.text
        await screen.press("w")
        await screen.shows("END")


async def test_only_fold_and_save(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with opened(cluster=cluster) as screen:
        await screen.press("l", "z")
        await screen.shows("folded", "×3  batch number 2999.", "3,002 lines")
        await screen.type("zolaptpo\n")
        await screen.tells("Did you mean `laptop`?")
        await screen.type("olaptop, 2\n")
        await screen.shows("Log · laptop, rank 2", "6,001 lines")
        assert "desktop" not in screen.text
        await screen.press("S", "enter")
        await screen.tells("Saved 6,001 lines")
        saved = tmp_path / f"{recorded.RUN}.log"
        lines = saved.read_text().splitlines()
        assert len(lines) == 6001 and lines[-1].endswith("END")
        saved.write_text("mine")
        await screen.press("S", "enter")
        await screen.shows("This file exists")
        assert saved.read_text() == "mine"


async def test_an_attempt_opens_its_own_lines():
    cluster = recorded.failing()
    cluster.logs["desktop"] = recorded.stored([(NOW - 710, 0, "from the first try")], 1) + cluster.logs["desktop"]
    async with opened(cluster=cluster) as screen:
        await screen.press("h", "j", "j", "enter")
        await screen.shows("attempt 1", "from the first try", "1 line")
