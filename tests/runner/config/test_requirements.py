from rankdeck.runner.config.requirements import read_requirements

FILES = {
    "requirements.txt": """\
# training
--extra-index-url https://example.invalid/simple
numpy>=1.26  # arrays
peft[dev] == 0.18.0 \\
    --hash=sha256:00
-e .
./wheels/local.whl
local-1.0-py3-none-any.whl
git+https://example.invalid/a.git#egg=a
tool @ https://example.invalid/tool.zip
-r more/dev.txt
""",
    "more/dev.txt": "--requirement=last.txt",
    "more/last.txt": "tomli; python_version < '3.11'",
}


def test_requirements_as_pip_takes_them(tmp_path):
    (tmp_path / "more").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    found = read_requirements(tmp_path / "requirements.txt").packages()
    assert [f"{each.name}{each.specifier}" for each in found] == ["numpy>=1.26", "peft==0.18.0", "tool", "tomli"]
