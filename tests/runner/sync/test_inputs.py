"""Sending a job's `inputs`, through a real agent."""

import shutil

import pytest

from rankdeck.runner.agent.base import places
from rankdeck.runner.agent.sync.inputs import CACHE_VARIABLES, for_container, resolve
from rankdeck.runner.config import Job, Node
from rankdeck.runner.reporting import Progress
from rankdeck.runner.runs.missing_input import from_log_line
from rankdeck.runner.sync.inputs import send_inputs


@pytest.fixture
def launch(unconnected, monkeypatch):
    """Syncs as a launch does. This machine's Hugging Face cache is in `outside`, and the node's in its workdir."""
    site = unconnected
    for name in CACHE_VARIABLES[:-1]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(site.outside.path))

    async def launch(*inputs, **options):
        job = Job("t", (), ("a",), inputs=inputs)
        await site.connect(Node("a", local=True, workdir=str(site.node.path), env={"HF_HOME": "hf"}), jobs=[job])
        site.reports.clear()
        await site.sync()
        result = await send_inputs(site.cluster, job, ["a"], site.reports.append, **options)
        assert not result.failures
        return result.findings

    return launch


async def test_ignored_files_are_sent_once_set_aside_when_deleted_and_not_pulled(unconnected, launch):
    site = unconnected
    site.project.write(files := {".gitignore": "*.bin", "data/a.bin": "1", "data/in/b.bin": "2", "c.bin": "3"})
    assert await launch("data", "c.bin") == []
    assert site.node.read() == files
    assert not (site.node / "data/.rankdeck").exists()
    assert any(isinstance(news, Progress) and news.text.startswith("Copying data") for news in site.reports)
    await launch("data", "c.bin")
    assert site.reports == []
    site.node.write({"data/made": "4"})
    await site.pull()
    assert site.pulled.read() == {"data/made": "4"}
    (site.project / "data/a.bin").unlink()
    site.project.write({"data/in/b.bin": "22"})
    await launch("data", "c.bin")
    (backup,) = places.inputs_folder().glob("*/backups/*/a.bin")
    assert backup.read_text() == files.pop("data/a.bin")
    shutil.rmtree(site.project / "data")
    assert await launch("data") == await launch() == []
    assert site.node.read() == files | {"data/in/b.bin": "22", "data/made": "4"}


async def test_a_nodes_own_version_is_left_alone_unless_told(unconnected, launch):
    site = unconnected
    site.project.write({"data/a": "ours"})
    site.node.write({"data/a": "theirs"})
    (finding,) = await launch("data")
    assert (finding.severity, site.node.read()) == ("warning", {"data/a": "theirs"})
    await launch("data", overwrite=True)
    assert site.node.read() == {"data/a": "ours"}


async def test_a_link_that_was_synced_gives_way_to_what_it_points_to(unconnected, launch):
    site = unconnected
    site.outside.write({"set/a": "1", "other/b": "2"})
    for name, target in {"same": "a", "more": "../other", "loop": site.outside / "set"}.items():
        (site.outside / "set" / name).symlink_to(target)
    (site.project / "data").symlink_to(site.outside / "set")
    await launch()
    await launch("data")
    assert site.node.read() == {"data/a": "1", "data/same": "->a", "data/more/b": "2"}


async def test_hub_models_and_data_sets_go_from_cache_to_cache(unconnected, launch):
    site = unconnected
    wanted = {"hub/models--o--m/blobs/1": "w", "hub/datasets--o--MySet/refs/main": "r", "datasets/o___my_set/x": "d"}
    site.outside.write(wanted | {"hub/models--o--m/blobs/2.incomplete": "", "hub/models--o--other/x": ""})
    (site.outside / "hub/models--o--m/snapshots/r").mkdir(parents=True)
    (site.outside / "hub/models--o--m/snapshots/r/w").symlink_to("../../blobs/1")
    assert await launch("hf:o/m", "hf:o/MySet") == []
    wanted["hub/models--o--m/snapshots/r/w"] = "->../../blobs/1"
    assert site.node.read() == {f"hf/{path}": text for path, text in wanted.items()}


async def test_an_input_that_no_one_has_is_an_error(launch):
    typo, model = await launch("dtaa", "hf:datasets/o/s")
    assert (typo.severity, typo.id) == ("error", "input-missing")
    assert model.fix.endswith("hf download o/s --repo-type dataset")


def test_a_container_gets_what_lies_outside_the_workdir(unconnected):
    site = unconnected
    site.node.write({"data/a": ""})
    site.outside.write({"set/a": "", "big/a": ""})
    (site.node / "linked").symlink_to(site.outside / "big")
    names = ["data", "linked", str(site.outside / "set"), "hf:o/m"]
    caches = {"HF_HUB_CACHE": "/c/hub", "HF_DATASETS_CACHE": "/c/sets"}
    mounts = [str(site.outside / "big"), str(site.outside / "set"), *caches.values()]
    assert for_container(names, str(site.node.path), caches) == (mounts, caches)


@pytest.mark.parametrize(
    ("line", "entry"),
    [
        ("FileNotFoundError: [Errno 2] No such file or directory: 'data/s/train.bin'", "data/s/"),
        ("[rank1]: FileNotFoundError: [Errno 2] No such file or directory: '/w/./raw/a b/x'", "raw/"),
        ("FileNotFoundError: top.bin not found.", "top.bin"),
        ("FileNotFoundError: [Errno 2] No such file or directory: '../outside/set'", "../outside/set/"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'keep.bin'", None),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'nowhere.bin'", None),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'out/last.bin'", None),
        ("loaded 'top.bin'", None),
    ],
)
def test_a_missing_file_that_is_here_but_not_sent_gets_the_line_to_add(unconnected, line, entry):
    site = unconnected
    site.project.write(dict.fromkeys(["data/s/train.bin", "raw/a b/x", "top.bin", "keep.bin", "out/last.bin"], ""))
    site.project.write({".gitignore": "*.bin\n!keep.bin\nraw/"})
    site.outside.write({"set/a": ""})
    config = site.config(jobs=[Job("t", (), ("a",), shared=("out",), inputs=("hf:m",))])
    finding = from_log_line(config, "t", "a", "/w", line)
    assert (finding and finding.fix) == (entry and f'Add under [jobs.t]: inputs = ["hf:m", "{entry}"]')


@pytest.mark.parametrize("written", ["~/hf", "$HOME/hf", "${HOME}/$PLACE"])
def test_variables_in_hf_home_mean_what_they_do_to_the_hub(monkeypatch, written):
    for name in CACHE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", "/home/dev")
    assert resolve("hub", "m", "/work", {"HF_HOME": written, "PLACE": "hf"}) == "/home/dev/hf/hub/m"
