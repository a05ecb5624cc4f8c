"""Reading cluster.toml."""

import contextlib
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.config import find_config, is_secret, load_config, parse_config
from rankdeck.runner.config.load import JOB_KEYS, NODE_KEYS
from rankdeck.runner.config.text_files import decode_text
from rankdeck.runner.errors import UsageError

PATH = Path("/home/dev/my project/cluster.toml")
JOB = '[nodes.a]\n[jobs.t]\ncommand = "x.py"\n'
EXAMPLE = """# café
[defaults]
python = "~/venv/bin/python"
env = { A = "1", B = 2 }

[nodes.desktop]
local = true

[nodes.laptop]
host = "dev@laptop.lan:2222"
workdir = "~/final project"
gpus = [0]
env = { B = "3" }

[nodes.attic]

[jobs.finetune]
command = '''train.py --name "a b" \\
    --epochs 3'''
nodes = ["laptop", "desktop"]

[jobs.builtin]
command = ["-m", "rankdeck.runner.train", "--max-steps", 5]
"""


def test_defaults_apply():
    config = parse_config(EXAMPLE, PATH)
    assert config.name == "my project"
    assert config.nodes["laptop"].env == {"A": "1", "B": "3"}
    assert config.nodes["attic"].python == "~/venv/bin/python"
    assert [node.target for node in config.nodes.values()] == ["desktop", "dev@laptop.lan:2222", "attic"]
    assert list(map(config.workdir, config.nodes)) == [str(PATH.parent), "~/final project", "~/rankdeck/my project"]
    finetune, builtin = config.jobs.values()
    assert finetune.command == ("train.py", "--name", "a b", "--epochs", "3")
    assert (finetune.nodes, finetune.stop_grace) == (("laptop", "desktop"), 10)
    assert (builtin.nodes, builtin.stop_grace, builtin.command[-1]) == (("desktop", "laptop", "attic"), 120, "5")


def test_shared_paths_and_inputs_are_normalised():
    shared = 'shared = ["out/last.pt", "./out/", "a//b.pt", "out", "outer"]\n'
    inputs = 'inputs = ["data/", "data/x", "~/sets/a/", "../b", "hf:gpt2", "hf:datasets/a/b"]'
    config = parse_config(f'tunnel = "auto"\n{JOB}{shared}{inputs}', PATH)
    assert (config.tunnel, config.job().shared) == ("auto", ("out", "a/b.pt", "outer"))
    assert config.job().inputs == ("data", "~/sets/a", "../b", "hf:gpt2", "hf:datasets/a/b")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_however_it_was_saved_it_reads_the_same(tmp_path, encoding, newline):
    path = tmp_path / "cluster.toml"
    path.write_bytes(EXAMPLE.replace("\n", newline).encode(encoding))
    assert load_config(path) == parse_config(EXAMPLE, path)


@pytest.mark.parametrize(
    ("text", "problem", "fix"),
    [
        ('[nodes.a]\nwrokdir = "x"', "nodes.a.wrokdir", "Did you mean `workdir`?"),
        ("[node.a]", "`node`", "Did you mean `nodes`?"),
        ("[nodes.a]\nrestarts = 1", "nodes.a.restarts", "[jobs.NAME]"),
        ('[nodes.a]\nname = "x"', "nodes.a.name", "top of the file"),
        ('[nodes.a]\nworkdir = "C:\\Users\\dev"', "line 2", "backslash"),
        ('[nodes.a]\nworkdir = "D:\\temp\\new"', "backslashes", "/mnt/c"),
        ('[nodes.a]\nworkdir = "work\\train"', "backslash", "forward slashes"),
        ("[nodes.a]\nhost = “b”", "line 2", "curly quotes"),
        ('[nodes.a]\nworkdir = "~project"', "nodes.a.workdir", "~/project"),
        ("[nodes.a]\n[nodes.a]", "line 2", "there already"),
        ('["at line 9"]\n["at line 9"]', "line 2", "there already"),
        ("```toml\n[nodes.a]\n```", "line 1", "fence"),
        ('[nodes.a]\nnproc = "2"', "nodes.a.nproc", "without quotes"),
        ("[nodes.a]\nnproc = true", "nodes.a.nproc", "without quotes"),
        ('[nodes.a]\nhost = "-oProxyCommand=x"', "nodes.a.host", "user@host"),
        ('[nodes.a]\naddress = "10.0.0.1/24"', "nodes.a.address", "without the /24"),
        ("[nodes.a]\ngpus = [0, 0]", "nodes.a.gpus", "[0, 1]"),
        ("[nodes.10.0.0.1]", "nodes.10.0", "Quote a name with dots"),
        ("[[nodes]]", "`nodes` must be a table", "single brackets"),
        ('[nodes."a/b"]', "unusable name", "letters"),
        ('name = "../x"\n[nodes.a]', "`name`", "home-lab"),
        ("", "no node", "[nodes.desktop]"),
        ("[nodes.a]\n[jobs.t]", "has no `command`", "train.py"),
        ('[nodes.a]\n[jobs.t]\ncommand = "--nproc 2 x.py"', "starts with `--nproc`", "Start with the script"),
        ('[nodes.a]\n[jobs.t]\ncommand = "x.py \'a"', "jobs.t.command", "Close the quote"),
        ('[nodes.abc]\n[jobs.t]\ncommand = "x.py"\nnodes = ["abd"]', "`abd`", "Did you mean `abc`?"),
        ('[nodes.a]\n[jobs.t]\ncommand = "x.py"\nmin_nodes = 2', "min_nodes", "at most 1"),
        ('[nodes.a]\n[jobs.t]\ncommand = "x.py"\nstop_grace = "10s"', "stop_grace", "or a unit"),
        ('[nodes.a]\n[jobs.t]\ncommand = "x.py"\nnode_timeout = nan', "node_timeout", "or a unit"),
        ('[nodes.a]\n[jobs.t]\ncommand = "x.py"\nlauncher = "mpi"', "launcher", "Did you mean `mpirun`?"),
        ('[nodes.a]\n[jobs.t]\ncommand = "x.py"\npass_env = ["T=hush"]', "pass_env", "letters"),
        ('tunnel = "allways"\n[nodes.a]', "`tunnel`", "Did you mean `always`?"),
        ("tunnel = true\n[nodes.a]", "`tunnel`", "auto, always, never"),
        (JOB + 'inputs = ["my\u00a0data"]', "non-breaking", "Type the value again"),
        (JOB + 'shared = "out"', "jobs.t.shared", '["one", "two"]'),
        *((JOB + f'shared = ["{path}"]', "outside", "out/") for path in ("/out", "~/../out", "../out", "a/../b")),
        *((JOB + f'shared = ["{path}"]', "too wide", "inside it") for path in (".", "./", "a/..")),
        *((JOB + f'inputs = ["{path}"]', "too wide", "inside it") for path in (".", "~/", "/", "../..")),
        (JOB + 'shared = [".rankdeck/x"]', "rankdeck's own", "Remove"),
        (JOB + 'shared = ["out/*.pt"]', "pattern", "the folder"),
        (JOB + "inputs = ['data\\train']", "backslash", "forward slashes"),
        (JOB + 'inputs = ["hf:a/b/c"]', "no model", "hf:datasets/"),
        (JOB + 'shared = ["data/out"]\ninputs = ["data/"]', "overlap", "only reads"),
        (JOB + 'shared = ["out"]\ninputs = ["./out/base.pt"]', "overlap", "only reads"),
        ('[nodes.a]\n[jobs.t]\ncommand = "x.py {{NNODES}}"', "{{NNODES}}", "{{nnodes}}"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(text, problem, fix):
    with pytest.raises(UsageError) as caught:
        parse_config(text, PATH).every_job()
    assert str(PATH) in caught.value.message and problem in caught.value.message
    assert fix in caught.value.fix
    assert "hush" not in caught.value.message


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ('command = "y.py"\nrestrats = 1', "jobs.bad.restrats"),
        ('command = "y.py"\nnodes = ["gone"]', "`gone`"),
        ("", "has no `command`"),
        ("command = y.py", "line 3"),
        ('command = """y.py', "not valid TOML"),
        ('command = "y.py"\n[jobs.bad.env]\nA = b', "line 5"),
        ('command = "y.py"\n[jobs.bad]\ncommand = "z.py"', "line 4"),
    ],
)
def test_a_mistake_in_one_job_refuses_that_job_alone(lines, problem):
    config = parse_config(f'[nodes.a]\n[jobs.bad]\n{lines}\n[nodes.b]\n[jobs.good]\ncommand = "x.py"', PATH)
    assert config.job("good").nodes == ("a", "b")
    with pytest.raises(UsageError, match=problem):
        config.job("bad")


def test_a_job_with_a_mistake_keeps_its_paths_and_secrets():
    job = parse_config(f'{JOB}restarts = "x"\nshared = ["out"]\npass_env = ["T"]\ninputs = 1', PATH).jobs["t"]
    assert (job.shared, job.pass_env, job.inputs) == (("out",), ("T",), ())


def test_a_broken_node_heading_after_a_job_is_not_taken_for_the_jobs():
    with pytest.raises(UsageError, match="line 4"):
        parse_config(f"{JOB}[nodes.b\n", PATH)


def test_a_file_that_is_too_large_or_not_text_is_refused():
    with pytest.raises(UsageError, match="1 MiB"):
        decode_text(b"#" * (2 << 20), "f")
    with pytest.raises(UsageError, match="line 2: this is not UTF-8"):
        decode_text("\n# café".encode("cp1252"), "f")
    for encoding in ("utf-16-le", "utf-16-be", "utf-32"):
        with pytest.raises(UsageError, match="not UTF-8"):
            decode_text("a = 1".encode(encoding), "f")


def test_it_is_found_in_a_parent_folder(tmp_path):
    (tmp_path / "cluster.toml").touch()
    assert find_config(tmp_path / "a" / "b") == tmp_path / "cluster.toml"


def test_the_root_config_is_valid():
    config = load_config(Path(__file__).parents[3])
    assert all(node.local for node in config.nodes.values()) and config.job()


scalars = st.one_of(st.booleans(), st.integers(-9, 70000), st.floats(), st.text(max_size=8), st.dates())
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner), max_leaves=4
)


def tables(keys):
    """Small ones, as the first bad value hides the rest."""
    return st.dictionaries(st.sampled_from(list(keys)), values, max_size=2)


@given(tables(NODE_KEYS), tables(JOB_KEYS))
def test_any_value_is_read_or_refused_with_a_fix(node, job):
    for document in ({"nodes": {"a": node}}, {"nodes": {"a": {}}, "jobs": {"t": {"command": "x", **job}}}):
        try:
            assert list(parse_config(tomli_w.dumps(document), PATH).nodes) == ["a"]
        except UsageError as error:
            assert error.fix


@given(st.integers(0, len(EXAMPLE)), st.binary(max_size=6))
def test_any_damage_is_read_or_refused(position, damage):
    data = EXAMPLE.encode()
    with contextlib.suppress(UsageError):
        assert parse_config(decode_text(data[:position] + damage + data[position + 1 :], "f"), PATH).nodes


def test_what_is_secret():
    secret = "HTTPS_PROXY=http://user:pw@p:1 https_proxy=user:pw@p:1 SMTP_PASS=1234 HF_TOKEN=hf_x APIKEY=x MYSQL_PWD=x"
    secret += " DB=postgres://u:p@h/d PIP_INDEX_URL=https://token@h/simple TOKENIZER_API_KEY=x"
    plain = "TOKENIZERS_PARALLELISM=false TOKENIZER_PATH=/t MAX_TOKENS=512 HTTPS_PROXY=http://p:1 PWD=/a BYPASS=x"
    plain += " NUM_PASSES=3 REPO=ssh://git@h/r MAIL=me@h"
    assert [line for line in f"{secret} {plain}".split() if is_secret(*line.split("="))] == secret.split()


@pytest.mark.parametrize(("written", "count"), [("6GiB", 6 << 30), ("1.5 gb", 3 << 29), ("500M", 500 << 20)])
def test_gpu_memory_is_read_with_its_unit(written, count):
    assert parse_config(f'{JOB}gpu_memory = "{written}"', PATH).job().gpu_memory == count


@pytest.mark.parametrize("written", ["6", '"6"', '"0GiB"', '"-1GiB"', '"6,5GiB"', "true"])
def test_gpu_memory_without_a_clear_amount_is_refused(written):
    with pytest.raises(UsageError, match="gpu_memory"):
        parse_config(f"{JOB}gpu_memory = {written}", PATH).job()
