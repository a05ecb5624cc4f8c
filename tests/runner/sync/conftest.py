import contextlib
import os

import pytest

from rankdeck.runner.config import Config, Node
from rankdeck.runner.nodes.cluster import Cluster
from rankdeck.runner.sync.pull import pull
from rankdeck.runner.sync.push import list_project, sync_nodes


class Folder:
    """A folder whose files are written and read by their relative paths."""

    def __init__(self, path):
        self.path = path

    def __truediv__(self, name):
        return self.path / name

    def write(self, files):
        for name, content in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def read(self):
        """Files give their text, links `->target` and empty folders `/`. rankdeck's own files are left out."""
        found = {}
        for folder, folders, names in os.walk(self.path):
            folders[:] = set(folders) - {".rankdeck"}
            if not folders and not names and folder != str(self.path):
                found[os.path.relpath(folder, self.path)] = "/"
            for path in (self.path / folder / name for name in {*folders, *names} - {".rankdeck-output"}):
                if path.is_symlink():
                    found[str(path.relative_to(self.path))] = f"->{os.readlink(path)}"
                elif path.is_file():
                    found[str(path.relative_to(self.path))] = path.read_bytes().decode("latin-1")
        return found


class Site:
    """A project, and a real agent for the node `a`, whose workdir is `node`."""

    def __init__(self, folder, stack):
        self._stack = stack
        self.project, self.node, self.outside = (Folder(folder / name) for name in ("project", "a b", "outside"))
        self.pulled = Folder(self.project / "pulled/a")
        self.project.path.mkdir()
        self.outside.path.mkdir()
        self.reports = []

    def config(self, *nodes, jobs=()):
        nodes = nodes or [Node("a", local=True, workdir=str(self.node.path))]
        root = self.project.path
        by_name = [{item.name: item for item in items} for items in (nodes, jobs)]
        return Config("test", root, root / "other.toml", *by_name)

    async def connect(self, *nodes, jobs=()):
        self.cluster = await self._stack.enter_async_context(Cluster(self.config(*nodes, jobs=jobs)))
        await self.cluster.await_first_contact()
        return self.cluster

    async def sync(self, exclude=(), report=None, **options):
        project = await list_project(self.cluster.config, exclude)
        nodes = list(self.cluster.nodes)
        return await sync_nodes(self.cluster, project, nodes, report or self.reports.append, **options)

    async def pull(self, *paths, report=None, **options):
        return (await pull(self.cluster, ["a"], report or self.reports.append, paths, **options))["a"]


@pytest.fixture(scope="session")
def _agent_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
async def unconnected(tmp_path, _agent_cache, monkeypatch):
    # Unpacking and compiling the agent anew for each test would take most of its time.
    monkeypatch.setenv("XDG_CACHE_HOME", str(_agent_cache))
    async with contextlib.AsyncExitStack() as stack:
        yield Site(tmp_path, stack)


@pytest.fixture
async def site(unconnected):
    await unconnected.connect()
    return unconnected
