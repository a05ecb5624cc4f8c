"""The limits that docs/limits.md states. Those on logs and records are tested with the keeper."""

from pathlib import Path

import pytest

from rankdeck.runner.agent.base import codec, wire
from rankdeck.runner.agent.keeper import output
from rankdeck.runner.agent.machine import commands
from rankdeck.runner.agent.mesh import peers
from rankdeck.runner.agent.model import logfile
from rankdeck.runner.config import load_config, parse_config
from rankdeck.runner.errors import RankdeckError, UsageError
from rankdeck.runner.jobs import sweep
from rankdeck.runner.nodes.cluster import Cluster

MIB = 1 << 20
LOCAL = "[nodes.a]\nlocal = true\n"


def test_the_manual_gives_the_sizes_that_the_code_has():
    manual = (Path(__file__).parents[1] / "docs/limits.md").read_text()
    for row in (
        f"operator and agent | {wire.MAX_FRAME >> 20} MiB",
        f"A heartbeat | {peers.MAX_HEARTBEAT >> 20} MiB",
        f"A log line | {logfile.MAX_LINE >> 10} KiB",
        f"restart | {output.MAX_LOG >> 30} GiB",
        f"disk is full | {output.MAX_BACKLOG >> 20} MiB",
        f"waiting in a project | {sweep.MOST_RUNS:,}",
    ):
        assert row in manual


def test_a_config_may_have_one_mebibyte_and_an_endless_one_is_refused(tmp_path):
    (path := tmp_path / "cluster.toml").write_text(LOCAL.ljust(MIB, "#"))
    assert load_config(path).nodes
    path.write_text(LOCAL.ljust(MIB + 1, "#"))
    for too_large in (path, Path("/dev/zero")):
        with pytest.raises(UsageError, match="limit of 1 MiB"):
            load_config(too_large)


def test_a_config_may_have_1024_nodes():
    text, path = "".join(f"[nodes.n{number}]\n" for number in range(1024)), Path("/p/cluster.toml")
    assert len(parse_config(text, path).nodes) == 1024
    with pytest.raises(UsageError, match="more than 1024"):
        parse_config(text + LOCAL, path)


async def test_a_message_over_64_mebibytes_is_refused_and_the_connection_goes_on(tmp_path):
    async with Cluster(parse_config(LOCAL, tmp_path / "cluster.toml")) as cluster:
        await cluster.await_first_contact()
        with pytest.raises(RankdeckError, match="limit of 64 MiB"):
            await anext(cluster.agent("a").stream(commands.run, ["x" * 64 * MIB]))
        assert [item.status async for item in cluster.agent("a").stream(commands.run, ["true"])] == [0]


def test_a_message_over_64_mebibytes_is_not_read():
    assert wire.payload_size(wire.HEADER.pack(0, 0, 64 * MIB)) == 64 * MIB
    with pytest.raises(codec.Malformed, match="limit of 64 MiB"):
        wire.payload_size(wire.HEADER.pack(1, 0, 64 * MIB))
