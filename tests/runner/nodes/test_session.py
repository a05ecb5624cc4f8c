"""A node's session ends up online or down, whatever happens while it connects."""

import asyncio
import socket
import subprocess
import sys

import pytest

from rankdeck.runner.agent.base.clock import in_time
from rankdeck.runner.config import parse_config
from rankdeck.runner.nodes.cluster import Cluster
from rankdeck.runner.nodes.local import LocalLink

LOCAL = "[nodes.box]\nlocal = true\n"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return lambda text: parse_config(text, tmp_path / "cluster.toml")


@pytest.mark.parametrize(("error", "told"), [(OSError(24, "Too many open files"), "Too many"), (KeyError("x"), "Key")])
async def test_any_error_while_connecting_is_told_and_tried_again(config, monkeypatch, error, told):
    async def fail(link):
        raise error

    async with Cluster(config(LOCAL)) as cluster:
        with monkeypatch.context() as patch:
            patch.setattr(LocalLink, "shell", fail)
            await in_time(cluster.await_first_contact(), 30)
        assert told in cluster.nodes["box"].down.message
        assert await cluster.until(lambda: cluster.nodes["box"].online, 60)


@pytest.mark.parametrize("nodes", [None, ["box"]])
@pytest.mark.parametrize("edited", [LOCAL, LOCAL.replace("box", "renamed")], ids=["corrected", "removed"])
async def test_waiting_ends_when_a_connecting_node_is_edited(config, nodes, edited):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with Cluster(config(f'[nodes.box]\nhost = "127.0.0.1:{silent.getsockname()[1]}"\n')) as cluster:
            waiting = asyncio.create_task(cluster.await_first_contact(nodes))
            await asyncio.sleep(0)
            assert not waiting.done()
            await cluster.reload(config(edited))
            await in_time(waiting, 30)
            assert "box" not in cluster.nodes or cluster.nodes["box"].online


async def test_closing_survives_a_dropped_cancellation(config, monkeypatch):
    async def deaf_once(link):
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.Event().wait()

    monkeypatch.setattr(LocalLink, "shell", deaf_once)
    async with Cluster(config(LOCAL)) as cluster:
        await asyncio.sleep(0)
        reloading = asyncio.create_task(cluster.reload(config(LOCAL.replace("box", "other"))))
        assert (await asyncio.wait([reloading], timeout=30))[0]


async def test_a_python_that_is_built_meanwhile_is_found(config, tmp_path):
    async with Cluster(config(f'{LOCAL}python = "{tmp_path}/env/bin/python"\n')) as cluster:
        await cluster.await_first_contact()
        assert (await cluster.python("box")).error
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
        assert not (await cluster.python("box")).error
        assert cluster.nodes["box"].python.version
