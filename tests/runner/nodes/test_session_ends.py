"""A session ends, whichever turn of the event loop its failure falls on."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from rankdeck.runner.agent.base.clock import in_time
from rankdeck.runner.config import Node
from rankdeck.runner.errors import RankdeckError
from rankdeck.runner.nodes import session


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.mark.parametrize("delay", range(8))
async def test_a_node_that_is_refused_just_as_it_answers_a_ping_is_reported(monkeypatch, delay):
    async def call(*_):
        await turns(delay)
        return 0.0

    async def stream(*_):
        yield await asyncio.Future()

    agent, down = Mock(call=call, stream=stream), asyncio.Event()
    monkeypatch.setattr(session, "start_agent", AsyncMock(return_value=agent))
    settings, refuse = session.SessionSettings(Node("a"), "p", "w"), AsyncMock(side_effect=RankdeckError("a namesake"))
    node = session.Session(settings, AsyncMock(return_value=Mock()), lambda: node.state.down and down.set(), 0, refuse)
    await in_time(down.wait(), 10)
    assert node.state.down.message == "a namesake"
    await node.close()


async def test_work_that_takes_too_long_is_ended():
    work = asyncio.Future()
    with pytest.raises(asyncio.TimeoutError):
        await in_time(work, 0)
    assert work.cancelled()
