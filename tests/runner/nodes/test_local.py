"""The link to this machine."""

import asyncio
import os

import psutil

from rankdeck.runner.agent.base.clock import in_time
from rankdeck.runner.nodes.local import LocalLink
from tests.lab import wait_until


def test_the_shell_is_out_of_ctrl_cs_reach_and_ends_in_its_own_time_after_its_input(tmp_path):
    async def use():
        channel = await LocalLink().shell()
        channel.write(f"echo $$; trap 'sleep 0.1; touch {tmp_path}/tidied' EXIT\n".encode())
        shell = int(await channel.read())
        assert os.getsid(shell) != os.getsid(0)
        channel.close()
        return shell

    shell = asyncio.run(use())
    wait_until(lambda: not psutil.pid_exists(shell), 10, "the shell to end and be reaped")
    assert (tmp_path / "tidied").exists()


async def test_a_flood_on_standard_error_blocks_nothing_and_its_end_is_kept():
    channel = await LocalLink().shell()
    channel.write(b"head -c 9000000 /dev/zero >&2; echo why >&2; exit\n")
    assert await in_time(channel.read(), 30) == b""
    assert (await channel.errors()).endswith("why\n")
    channel.close()
