"""What a sync does to a workdir, through a real agent."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rankdeck.runner.config import Job, Node
from rankdeck.runner.errors import RankdeckError
from rankdeck.runner.findings import Finding
from rankdeck.runner.nodes.agent import Agent


def told(result):
    return [(finding.severity, finding.evidence) for finding in result.findings]


def backups(site):
    folder = site.node / ".rankdeck/backups"
    return {str(path.relative_to(folder)).partition("/")[2]: path for path in folder.rglob("*")}


async def test_links_modes_and_odd_names_survive(site):
    odd = ["a b/'$(x)\".txt", "new\nline", "-rf", os.fsdecode(b"caf\xe9"), "日本語", "x" * 255]
    site.project.write({name: ascii(name) for name in odd} | {"empty": "", "run.sh": "same", "twin": "same"})
    site.project.write({"big": random.Random(1).randbytes(3_500_000)})
    (site.project / "run.sh").chmod(0o755)
    (site.project / "twin").chmod(0o400)
    (site.project / "hollow/inner").mkdir(parents=True)
    for name, target in {"near": "a b", "dangling": "nowhere", "far": site.outside.path}.items():
        (site.project / name).symlink_to(target)
    assert told(await site.sync()) == []
    assert site.node.read() == site.project.read()
    assert [(site.node / name).stat().st_mode & 0o777 for name in ("run.sh", "twin")] == [0o755, 0o400]
    assert (site.node / ".rankdeck/.gitignore").read_text() == "*\n"
    assert not list((site.node / ".rankdeck/objects").iterdir())
    (site.project / "run.sh").chmod(0o644)
    await site.sync()
    assert (site.node / "run.sh").stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize("count", [3, 600])
async def test_an_unchanged_project_costs_one_request(site, monkeypatch, count):
    site.project.write({f"{number}.py": str(number) for number in range(count)})
    await site.sync()
    untouched = (site.node / "0.py").stat()
    site.project.write({"1.py": "edited"})
    assert (await site.sync()).outcomes == {"a": "1 file updated"}
    requests, request = [], Agent._request
    monkeypatch.setattr(Agent, "_request", lambda *args: requests.append(args[1]) or request(*args))
    assert (await site.sync()).outcomes == {"a": "up to date"}
    assert [function.__name__ for function in requests if ".sync." in function.__module__] == ["survey"]
    assert (site.node / "0.py").stat().st_ctime_ns == untouched.st_ctime_ns
    (site.node / "2.py").unlink()
    await site.sync()
    assert site.node.read() == site.project.read()


async def test_any_sequence_of_edits_is_mirrored(site):
    chance = random.Random(7)
    for _ in range(80):
        for _ in range(chance.randint(1, 3)):
            parts = chance.choices(["a", "b.py"], k=chance.randint(1, 3))
            path = site.project.path.joinpath(*parts)
            for above in reversed(path.parents[: len(parts) - 1]):
                if above.is_symlink() or above.is_file():
                    above.unlink()
                above.mkdir(exist_ok=True)
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
            kind = chance.choice(["file", "file", "link", "folder", "nothing"])
            if kind == "file":
                path.write_text(chance.choice(["", "1", "2"]))
            elif kind == "link":
                path.symlink_to(chance.choice([site.outside.path, "a", "b.py", ".."]))
            elif kind == "folder":
                path.mkdir()
        assert told(await site.sync()) == []
        assert site.node.read() == site.project.read()
    assert site.outside.read() == {}


async def test_only_own_unmodified_files_are_removed(site):
    site.node.write({"pkg/adopted.py": "1", "out/model.pt": "weights"})
    site.project.write({"pkg/adopted.py": "1", "pkg/gone.py": "2", "out/a": "3", "notes": "4", "edited.py": "5"})
    await site.sync()
    site.node.write({"notes": "mine", "edited.py": "mine", "pkg/__pycache__/gone.cpython-310.pyc": ""})
    shutil.rmtree(site.project.path)
    site.project.path.mkdir()
    result = await site.sync()
    assert site.node.read() == {"pkg/adopted.py": "1", "out/model.pt": "weights", "notes": "mine", "edited.py": "mine"}
    differs, kept = result.findings
    assert differs.evidence == "edited.py: changed on the node, and no longer in the project"
    assert kept.summary == "pkg/adopted.py is no longer synced, and stays on a."


async def test_what_another_job_needs_stays(unconnected):
    site = unconnected
    await site.connect(jobs=[Job("other", (), ("a",), exclude=("!data/",))])
    site.project.write({".gitignore": "data/", "data/x": "1", "docs/a.md": "2", ".env": "3"})
    await site.sync(["!data/"])
    site.project.write({".gitignore": "data/\n.env"})
    await site.sync(["docs/"])
    assert site.node.read().keys() == {".gitignore", "data/x", "docs/a.md", ".env"}


async def test_an_ignored_file_stays_on_the_node_for_good_and_is_named_once(site):
    site.project.write({"data/sent": "1", "data/adopted": "2"})
    site.node.write({"data/adopted": "2"})
    await site.sync()
    site.project.write({".gitignore": "data/"})
    assert [finding.id for finding in (await site.sync()).findings] == ["files-kept"]
    site.project.write({"a.py": ""})
    assert told(await site.sync()) == []
    await site.pull()
    assert "data/sent" not in site.pulled.read()
    shutil.rmtree(site.project / "data")
    await site.sync()
    assert {"data/sent", "data/adopted"} <= site.node.read().keys()


async def test_a_result_that_the_node_wrote_over_syncs_file_is_not_syncs(site):
    site.project.write({"result": "draft"})
    await site.sync()
    for folder in (site.node, site.project):
        folder.write({"result": "final"})
    await site.sync()
    (site.project / "result").unlink()
    await site.sync()
    assert site.node.read() == {"result": "final"}


async def test_shared_paths_are_neither_sent_nor_overwritten_nor_removed(unconnected):
    site = unconnected
    await site.connect()
    site.project.write({"out/a": "1", "out/b": "1", "last.pt": "1"})
    await site.sync()
    await site.connect(jobs=[Job("t", (), ("a",), shared=("out", "last.pt")), Job("other", (), ("a",))])
    site.project.write({"out/a": "2", "out/new": "2"})
    for name in ("out/b", "last.pt"):
        (site.project / name).unlink()
    await site.sync(overwrite=True)
    assert site.node.read() == {"out/a": "1", "out/b": "1", "last.pt": "1"}
    (note,) = [news for news in site.reports if isinstance(news, Finding)]
    assert note.summary.startswith("This machine's out is not sent")


async def test_links_that_will_dangle_are_named(site):
    site.project.write({".gitignore": "big/", "big/x": "", "src/a.py": ""})
    links = {"both-have": site.outside.path, "src/up": "../big/x", "broken": "/no/such"}
    for name, target in {**links, "near": "src", "down": "big"}.items():
        (site.project / name).symlink_to(target)
    (warning,) = (await site.sync()).findings
    assert warning.fix.endswith('inputs = ["down", "src/up"]')


async def test_the_nodes_own_versions_are_named_and_backed_up(site):
    site.project.write({"train.py": "ours", "result.txt": "ours"})
    site.node.write({"result.txt": "theirs", "dir/theirs": "x", "file": "y"})
    await site.sync()
    site.node.write({"train.py": "node"})
    site.project.write({"new.py": "", "dir": "now a file", "file/inner": "now a folder"})
    result = await site.sync()
    in_the_way = "a link, file or folder of the node's is in its way"
    assert told(result) == [
        ("error", "train.py: changed on the node"),
        ("warning", f"dir: {in_the_way}\nfile/inner: {in_the_way}\nresult.txt: not written by rankdeck"),
    ]
    theirs = {"train.py": "node", "result.txt": "theirs", "dir/theirs": "x", "file": "y"}
    assert site.node.read() == theirs | {"new.py": ""}
    assert told(await site.sync(overwrite=True)) == []
    assert site.node.read() == site.project.read()
    assert {name: path.read_text() for name, path in backups(site).items() if path.is_file()} == theirs


async def test_nothing_is_changed_through_a_link(site):
    site.project.write({"data/same": "1", "data/gone": "2", "one.py": "3"})
    await site.sync()
    for name in ("data", "one.py"):
        (site.node / name).rename(site.outside / name)
        (site.node / name).symlink_to(site.outside / name)
    before = site.outside.read()
    (site.project / "data/gone").unlink()
    site.project.write({"data/new": "4", "one.py": "5"})
    assert [severity for severity, _ in told(await site.sync())] == ["error", "warning"]
    await site.sync(overwrite=True)
    assert site.node.read() == site.project.read()
    assert site.outside.read() == before


async def test_source_behind_a_link_is_still_watched(site):
    site.project.write({"src/a.py": "1"})
    site.outside.write({"a.py": "1"})
    site.node.path.mkdir()
    (site.node / "src").symlink_to(site.outside.path)
    assert told(await site.sync()) == []
    site.outside.write({"a.py": "2"})
    assert told(await site.sync())[0][0] == "error"


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_stale_bytecode_never_shadows_an_edit(site, elsewhere):
    environment = {"PYTHONPYCACHEPREFIX": str(site.outside.path)} if elsewhere else {}
    for value in "123":
        site.project.write({"module.py": f"print({value})"})
        await site.sync()
        argv = [sys.executable, "-S", "-c", "import module"]
        assert subprocess.check_output(argv, cwd=site.node.path, env=environment, text=True) == f"{value}\n"


async def test_a_damaged_manifest_loses_nothing_and_a_newer_one_is_refused(site):
    site.project.write({"a.py": "1", "b.py": "2"})
    await site.sync()
    site.node.write({".rankdeck/manifest.json": '{"format": 1, "fi', "b.py": "node"})
    assert told(await site.sync()) == [("error", "b.py: not written by rankdeck")]
    site.node.write({".rankdeck/manifest.json": '{"format": 2}'})
    with pytest.raises(RankdeckError, match="newer rankdeck"):
        await site.sync()


async def test_the_manifest_of_the_first_release_is_read_whole(site):
    """Commit bb23669 stored it after adopting data/own.txt and writing the rest."""
    manifest = (Path(__file__).parents[2] / "data/sync-v1/manifest.json").read_bytes()
    site.node.write({"train.py": "print(1)\n", "gone.py": "print(2)\n", "data/own.txt": "adopted\n"})
    site.node.write({".rankdeck/manifest.json": manifest})
    (site.node / "empty").mkdir()
    (site.node / "link").symlink_to("train.py")
    site.project.write({"train.py": "print(3)\n"})
    assert (await site.sync()).outcomes == {"a": "1 file updated, 2 files removed"}
    assert site.node.read() == {"train.py": "print(3)\n", "data/own.txt": "adopted\n"}


async def test_a_node_with_sync_off_gets_nothing_but_is_compared(unconnected):
    site = unconnected
    await site.connect(Node("a", local=True, workdir=str(site.node.path), sync=False))
    site.project.write({"same.py": "1", "differs.py": "2", "absent.py": "3", "data": "4"})
    site.node.write(theirs := {"same.py": "1", "differs.py": "9", "data": "9"})
    result = await site.sync(overwrite=True)
    assert told(result) == [("error", "differs.py: not written by rankdeck"), ("warning", "absent.py: not on the node")]
    assert site.node.read() == theirs
    assert not (site.node / ".rankdeck").exists()


async def test_the_project_folder_itself_is_left_untouched(unconnected):
    site = unconnected
    (site.outside / "alias").symlink_to(site.project.path)
    await site.connect(Node("a", local=True), Node("b", local=True, workdir=str(site.outside / "alias")))
    site.project.write({"a.py": ""})
    assert set((await site.sync()).outcomes.values()) == {"uses the project folder itself"}
    assert os.listdir(site.project.path) == ["a.py"]
