"""What the manual shows is what the product does."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import tomli

from rankdeck.runner.config import parse_config
from rankdeck.runner.enrol.adopt import adopt
from rankdeck.runner.enrol.importers.tables import Additions
from scripts import reference_pages

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"]
LAUNCHERS = ROOT / "docs/launchers.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_lists_of_commands_and_keys_are_current():
    for page, text in reference_pages.pages().items():
        assert page.read_text(encoding="utf-8") == text, "run: python scripts/reference_pages.py"


def test_every_toml_block_is_a_valid_config():
    found = [(page, block) for page in PAGES for block in blocks(page, "toml")]
    assert found
    for page, block in found:
        whole = block if "nodes" in tomli.loads(block) else f"{block}\n[nodes.a]\n[nodes.b]\n"
        assert parse_config(whole, page).nodes


def test_the_torchrun_lines_import_as_shown(tmp_path, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "desktop")
    lines = next(block for block in blocks(LAUNCHERS, "sh") if "--nnodes" in block)
    written = adopt(lines, "launch.sh", tmp_path, Additions(["local", "dev@laptop"]), print, dry_run=True)
    assert written.endswith(blocks(LAUNCHERS, "toml")[0])


@pytest.mark.slow
def test_the_ddp_script_keeps_its_ranks_in_step(tmp_path):
    (tmp_path / "ddp.py").write_text(blocks(LAUNCHERS, "python")[0])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    argv = ["env", "GLOO_SOCKET_IFNAME=lo", *torchrun, "--nproc-per-node", "2", "ddp.py"]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=True)
    first, second = re.findall(r"sum to (\d\.\d{6})", done.stdout)
    assert first == second and float(first) == pytest.approx(8, abs=0.5)
