"""The screen and its cluster.toml, with real agents on this machine."""

from rankdeck.runner.config import load_config
from rankdeck.tui.cli.common import load_or_local
from tests.tui.driving import opened

ONE = "[nodes.first]\nlocal = true\n"


async def test_an_edit_is_picked_up_and_a_broken_one_is_survived(terminal, tmp_path):
    path = tmp_path / "cluster.toml"
    path.write_text(ONE)
    async with opened(load_config(path)) as screen:
        await screen.shows("1/1 nodes", "No job yet")
        path.write_text(ONE + 'wrokdir = "x"\n')
        await screen.tells("`workdir`")
        await screen.shows("1/1 nodes", "cluster.toml has a mistake")
        path.write_text(ONE + '[nodes.second]\nlocal = true\n[keys]\nquit = "Q"\n')
        await screen.shows("2/2 nodes", "Q Quit")
        await screen.lacks("has a mistake")
        await screen.press("j", "enter")
        await screen.shows("second · ● online")
        path.write_text(ONE)
        await screen.shows("1/1 nodes", "PORTS", "q Quit")


async def test_it_opens_although_a_job_has_a_mistake(terminal, tmp_path):
    (tmp_path / "cluster.toml").write_text(ONE + "[jobs.t]\n")
    async with opened(load_config(tmp_path)) as screen:
        await screen.shows("1/1 nodes", "t has a mistake")


async def test_without_a_file_it_shows_this_machine(terminal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with opened(load_or_local(None)) as screen:
        await screen.shows("1/1 nodes", "No cluster.toml here", "a Add node")
        await screen.press("s")
        await screen.shows("has no job")
        await screen.press("escape")
        (tmp_path / "cluster.toml").write_text(ONE)
        await screen.shows("first")
