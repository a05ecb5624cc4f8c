"""The table of versions and the page for a bug report, on recorded facts."""

from rankdeck.runner.config import Job
from rankdeck.runner.doctor import report
from rankdeck.runner.doctor.drift import drift
from rankdeck.runner.findings import Finding
from tests.runner.doctor.recorded import CPU, CU121, RTX_5070_TI, WINDOWS, Driver, node


def test_the_odd_one_is_marked_in_each_row():
    table = drift([node("a", (RTX_5070_TI,), CU121), node("b", clock=90.0), node("c")])
    assert table.cells() == [
        ["", "a", "b", "c"],
        ["Python", "3.11.9", "3.11.9", "3.11.9"],
        ["torch", "2.4.1+cu121 *", "2.8.0+cu128", "2.8.0+cu128"],
        ["CUDA", "12.1 *", "12.8", "12.8"],
        ["NCCL", "2.20.5 *", "2.27.3", "2.27.3"],
        ["driver", "580.65.06", "580.65.06", "580.65.06"],
        ["torch supports GPU", "no *", "yes", "yes"],
        ["clock", "in step", "1m ahead *", "in step"],
    ]


def test_rows_that_apply_to_no_node_are_left_out():
    table = drift([node(name, (), CPU, Driver()) for name in "ab"])
    assert [row.label for row in table.rows] == ["Python", "torch", "CUDA", "clock"]
    assert not table.has_odd


def test_a_container_node_does_not_show_its_hosts_python():
    assert drift([node("a"), node("b", torch={}, spec={"container": "x"})]).cells()[1] == ["Python", "3.11.9", "-"]


def test_alike_nodes_of_a_large_cluster_share_a_column():
    nodes = [node(f"n{number}", **{"torch": CU121} if number == 40 else {}) for number in range(64)]
    assert drift(nodes).cells()[0] == ["", "n0 and 62 more", "n40"]


def test_a_finding_of_many_nodes_is_read_once():
    findings = [Finding("fd-limit", "warning", name, "few") for name in "ab"] + [Finding("x", "info", None, "")]
    assert [found.node for found in report.fold(findings)] == ["a, b", None]


def test_text_from_a_node_stays_text_on_the_page():
    finding = Finding("torch-broken", "error", "a", "<img src=x> | \x1b[31m*red*", "```\n# heading", "")
    nodes = [node("a", windows=WINDOWS)]
    job = Job("train", ("train.py", "--password", "abc", "--max-tokens=abc1"), ("a",), {"WANDB_API_KEY": "xyz"})
    page = report.render("about", [finding], drift(nodes), nodes, [], [job], [])
    assert r"\<img src=x\> \| \*red\*" in page
    assert "````text\n```\n# heading\n````" in page
    assert "Windows build 26100, networking mirrored" in page
    assert r"--password '\[hidden\]' --max-tokens=abc1 | a | WANDB\_API\_KEY |" in page
