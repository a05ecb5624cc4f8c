import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.network.check import check_network
from rankdeck.runner.network.collective import TrialOutput, parse_output, trial_all_reduce
from rankdeck.runner.rank.probes.all_reduce import MARKER
from rankdeck.runner.runs.prepare import job_spec
from rankdeck.runner.runs.spec import with_routes
from tests.end_to_end.project import processes
from tests.lab import wait_until
from tests.runner.network.network_lab import configure, connected

JOB = '[jobs.train]\ncommand = "train.py"\n'


async def routed_spec(cluster):
    nodes = list(cluster.nodes)
    network = await check_network(cluster, nodes, None, thorough=False)
    return with_routes(await job_spec(cluster, cluster.config.job(), nodes), network.routes)


def ranks_on(host):
    return processes(host, "all_reduce")


@pytest.mark.slow
async def test_uneven_nodes_reduce_and_the_bus_bandwidth_follows_nccl_tests(make_lab):
    lab = make_lab(2)
    async with connected(lab, configure(lab, JOB, n2="nproc = 2")) as cluster:
        trial = await trial_all_reduce(cluster, await routed_spec(cluster), {}, "gloo", (4096, 1 << 20), 280)
    assert (trial.ok, trial.world_size, [each.size for each in trial.timings]) == (True, 3, [4096, 1 << 20])
    assert all(each.bus_bandwidth == pytest.approx(each.size / each.seconds * 4 / 3) for each in trial.timings)


async def test_a_broken_rank_is_named_without_its_secrets_and_the_others_are_ended(make_lab):
    lab = make_lab(2)
    lab["n2"].write("broken/torch.py", "import os\nraise ImportError('no luck with ' + os.environ['HF_TOKEN'])")
    config = configure(lab, JOB, n2='env = { PYTHONPATH = "/home/ops/broken" }')
    # JSON spells the first differently, and the second is also a rank's number.
    secrets = {"n2": {"HF_TOKEN": 'hf_1234"é', "USE_TOKEN": "1"}}
    async with connected(lab, config) as cluster:
        trial = await trial_all_reduce(cluster, await routed_spec(cluster), secrets, "gloo")
        wait_until(lambda: not ranks_on(lab["n1"]), what="rank 0 to be ended")
    (failure,) = trial.failures
    assert (trial.ok, failure.node, failure.rank) == (False, "n2", 1)
    assert failure.error == "ImportError: no luck with [hidden]"
    assert "Traceback" in failure.output and "hf_1234" not in failure.output


async def test_a_hanging_rank_says_how_far_it_got(make_lab):
    lab = make_lab(1)
    lab["n1"].write("slow/torch.py", "import time\ntime.sleep(600)")
    async with connected(lab, configure(lab, JOB, n1='env = { PYTHONPATH = "/home/ops/slow" }')) as cluster:
        spec = await routed_spec(cluster)
        hung = await trial_all_reduce(cluster, spec, {}, "gloo", timeout=0.5)
    assert [failure.error for failure in hung.failures] == ["Still in the import of torch after 0.5 s"]


async def test_the_one_of_a_nodes_ranks_that_dies_is_named_and_the_rest_end(make_lab):
    lab = make_lab(1)
    lab["n1"].write("odd/torch.py", "import os, time\nos.abort() if os.environ['RANK'] == '1' else time.sleep(600)")
    config = configure(lab, JOB, n1='nproc = 3\nenv = { PYTHONPATH = "/home/ops/odd" }')
    async with connected(lab, config) as cluster:
        (failure,) = (await trial_all_reduce(cluster, await routed_spec(cluster), {}, "gloo")).failures
    assert (failure.rank, failure.error) == (1, "Killed by signal 6 in the import of torch")
    wait_until(lambda: not ranks_on(lab["n1"]), what="the other ranks to be ended")


@given(st.binary(), st.text(), st.binary())
def test_a_report_is_found_amid_any_output(before, error, after):
    line = f"\n{MARKER}{json.dumps({'rank': 0, 'error': error})}\n{MARKER}[\n".encode()
    news, text = parse_output(before + line + after)
    assert news == [TrialOutput(0, error=error)] and "\x1b" not in text
