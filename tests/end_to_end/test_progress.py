"""`runs --json` reads each run's step and loss from the end of its log."""

from tests.end_to_end.project import Project

SCRIPT = """
import os, sys
if os.environ["RANK"] == "0":
    for step in range(1, 20001):
        print(f"step {step}/30000 loss {sys.argv[1]}")
    print("an evaluation that says much\\n" * 1000)
"""


def test_each_run_has_its_own_progress_however_much_follows_it(make_lab):
    project = Project(make_lab(2), SCRIPT, launcher="env")
    for loss in ("0.25", "nan"):
        project.lab.rankdeck("run", "--", loss, check=True)
    assert [run["progress"] for run in project.runs()] == [
        {"step": 20000, "steps": 30000, "loss": None},
        {"step": 20000, "steps": 30000, "loss": 0.25},
    ]
