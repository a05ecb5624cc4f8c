"""Keeps a project away from the runs and workdir of another whose folder has the same name."""

import asyncio
import json
import os

from ..agent.runs import projects
from ..config import Config, identity
from .agent import Agent
from .link import NodeDown


def is_on_disk(config: Config) -> bool:
    return config.path is not None and os.path.isfile(config.path)


def _chose_its_name(config: Config) -> bool:
    """Whether the user chose the name. Folders that were given the same name on purpose are one project."""
    return config.joins or config.name != config.root.name


async def check(agent: Agent, config: Config) -> None:
    """Raise NodeDown if the project's name is another's on that node."""
    if _chose_its_name(config) or not is_on_disk(config):
        return
    # The folder's own mark nearly always does, and the others may take a call of git.
    if await agent.call(projects.rival, config.name, [identity.folder_mark(config.root)]):
        marks = await asyncio.to_thread(identity.marks, config)
        if rival := await agent.call(projects.rival, config.name, marks):
            raise _name_taken(config, rival)


async def claim(agent: Agent, config: Config, marks: list[str]) -> None:
    """Record on the node that the name is this project's. Raises NodeDown if it is another's."""
    folder = f"{os.uname().nodename}:{config.root}"
    if rival := await agent.call(projects.claim, config.name, marks, folder, _chose_its_name(config)):
        raise _name_taken(config, rival)


def _name_taken(config: Config, rival: str) -> NodeDown:
    name = json.dumps(f"{config.name}-{identity.folder_mark(config.root)[:4]}", ensure_ascii=False)
    return NodeDown(
        "name taken",
        f"The name `{config.name}` belongs to another project there, from {rival}.",
        f"Give this project a name of its own, at the top of {config.path}: name = {name}\n"
        "If both folders are one project, run `rankdeck sync --same-project` here once.",
    )
