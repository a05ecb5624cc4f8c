"""The leader and members on real folders, with a script that can be stopped between any two of its writes."""

import asyncio
import contextlib
import io
import json
import os
import re
import shutil
import socket
import time
import zipfile

from rankdeck.runner.agent.mesh.channel import Channel
from rankdeck.runner.agent.shared import leader, listing, member, script, store
from rankdeck.runner.agent.shared.leader import Leader
from rankdeck.runner.agent.shared.workdir import Workdir

ROOTS = ("out", "snapshot.pt")


def archive(step):
    """A file with torch.save's frame."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr(zipfile.ZipInfo("data"), f"step={step:04}")
    return buffer.getvalue()


def next_tick():
    """Files are dated by a clock that moves every few milliseconds."""
    before = time.time()
    while (now := time.clock_gettime(5)) <= before:
        time.sleep(0.0005)
    return now


class Node:
    def __init__(self, world, name, path):
        self.name, self.path, self.open, self.kept, self.put_back = name, path, set(), [], []
        self.pipes = path.with_name(f"{name}.pipes")
        path.mkdir(exist_ok=True), self.pipes.mkdir(exist_ok=True)
        self.store = store.Store(path, world.roots, name, "run")
        self.workdir = Workdir(path, world.roots, name, self.store, lambda: self.open)
        self.losses = 0, False
        self.member = member.Member(name, self.store, self.workdir, self.new_script(), world.dial, self.changed)
        self.store.arrive()

    def new_script(self):
        return script.Script(self.pipes, self.workdir.is_own, losses=lambda: self.losses)

    def changed(self, _, upset):
        self.kept += upset.aside
        self.put_back += upset.put_back

    def tell(self, event, **details):
        self.member.script.hear(0, {"event": event, **details})

    def blobs(self):
        return [path.read_bytes() for path in self.path.glob(".rankdeck/shared/*/blobs/*") if not path.suffix]

    def held(self):
        return {save.number: save.kept for save in self.store.held()}

    def contents(self):
        paths = (path for path in self.path.rglob("*") if path.is_file() and ".rankdeck" not in path.parts)
        return {str(path.relative_to(self.path)): path.read_bytes() for path in paths}


class World:
    """Time passes only when the test says so, and each node's files carry a date that is wrong in its own way.

    Without `has_optimizer` the ranks tell of no step.
    """

    def __init__(self, folder, patch, count=3, roots=ROOTS, same_disk=(), has_optimizer=True):
        self.now, self.attempt, self.steps, self.roots, self.tasks = 1000.0, 0, 0, roots, []
        self.has_optimizer, self.restored = has_optimizer, False
        patch.setattr(member, "uptime", lambda: self.now)
        patch.setattr(script, "uptime", lambda: self.now)
        patch.setattr(os, "fsync", lambda _: None)
        patch.setattr(leader, "LARGE", len(archive(0)))
        names = [f"n{number}" for number in range(1, count + 1)]
        self.nodes = {name: Node(self, name, folder / ("n1" if name in same_disk else name)) for name in names}
        self.members = tuple(names)

    def __getitem__(self, name):
        return self.nodes[name]

    async def dial(self, name):
        if name not in self.members:
            raise ConnectionError("it is off")
        near, far = [Channel(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()]

        async def serve():
            with contextlib.closing(far), contextlib.suppress(OSError):
                await far.greet("key", dialled=False)
                await self[name].member.serve(far)

        self.tasks.append(asyncio.create_task(serve()))
        await near.greet("key", dialled=True)
        return near

    def lead(self, members, run="run"):
        self.leader = Leader(
            lambda n, call: self[n].member.answer(call), run, self.attempt, members, 1, lambda: self.now
        )

    async def begin(self, *members, resumes=True, run="run", steps=True, **options):
        """Start an attempt, and return the files that all its members begin with."""
        self.attempt, self.steps, self.members = self.attempt + 1, 0, members or tuple(self.nodes)
        self.lead(self.members, run)
        await self.leader.align("opening", **options)
        first, *others = (self[name].contents() for name in self.members)
        assert all(other == first for other in others)
        self.restored = resumes and bool(first)
        for name in self.members:
            self[name].member.script = self[name].new_script()
            for path in first if resumes else ():
                self[name].tell("read", path=path)
        if steps:
            self.step()
        return first

    def step(self):
        if not self.has_optimizer:
            return
        self.steps, date = self.steps + 1, next_tick()
        for node in map(self.nodes.get, self.members):
            node.tell("steps", count=self.steps, dates=[date], restored=self.restored)
            with contextlib.suppress(FileNotFoundError):
                token, left_out, moving = json.loads((node.pipes / "question").read_text())
                digest = listing.digest(listing.walk(node.workdir.roots, left_out), moving)
                node.tell("answer", token=token, count=self.steps, digest=digest)

    async def wait(self, seconds):
        """The script does nothing that shows."""
        for _ in range(3):
            await self.leader.copy_finished_save()
            self.now += seconds / 2

    async def train(self, seconds=4):
        for _ in range(4):
            self.step()
            await self.leader.copy_finished_save()
            self.now += seconds / 3

    async def end(self, code, rebooted=None, is_told=False):
        """All ranks exit with `code`, but for those of a node that loses its power. They may first be told to."""
        for node in map(self.nodes.get, self.members):
            if not is_told:
                node.member.script.exited(0, code)
            node.member.end_attempt(self.attempt)
            node.open.clear()
            if node.name != rebooted:
                node.member.script.exited(0, code)
                await node.member.ranks_ended(1)
        if rebooted:
            self.nodes[rebooted] = Node(self, rebooted, self[rebooted].path)

    async def finish(self):
        """The run succeeds."""
        await self.end(0)
        self.lead(self.members)
        await self.leader.align("closing")

    def delete(self, name, path):
        """As the script would."""
        path = self[name].path / path
        self[name].tell("removing", path=str(path.relative_to(self[name].path)), count=self.steps)
        (shutil.rmtree if path.is_dir() else os.remove)(path)

    def writing(self, name, path, content):
        """Pauses once the file is empty, half written and closed."""
        node, target = self[name], self[name].path / path
        target.parent.mkdir(parents=True, exist_ok=True)
        node.open.add(str(target))
        for size in (0, len(content) // 2, len(content)):
            target.write_bytes(content[:size])
            self.now += 0.001
            os.utime(target, (date := self.now + 1e6 * (5 - int(name[1])), date))
            if size == len(content):
                node.open.discard(str(target))
            yield

    def write(self, name, path, content):
        for _ in self.writing(name, path, content):
            pass


async def save(world, style, step):
    for _ in style(world, step):
        pass
    await world.train()


def in_place(world, step):
    yield from world.writing(world.members[0], "snapshot.pt", archive(step))


def unknown_format(world, step):
    yield from world.writing(world.members[0], "out/state", b"step=%04d" % step)


def pair_in_place(world, step):
    for name in ("model", "optimizer"):
        yield from world.writing(world.members[0], f"out/{name}.pt", archive(step))


def two_folders(world, step):
    for name in ("model/weights.pt", "optim/state.pt"):
        yield from world.writing(world.members[0], f"out/{name}", archive(step))


def state_then_model(world, step):
    yield from world.writing(world.members[0], "out/state.json", b'"step=%04d"' % step)
    yield from world.writing(world.members[0], "out/model.pt", archive(step))


def write_then_rename(world, step):
    yield from world.writing(world.members[0], "out/last.ckpt.tmp", archive(step))
    (folder := world[world.members[0]].path / "out").joinpath("last.ckpt.tmp").replace(folder / "last.ckpt")
    yield


def delete_then_write(world, step):
    for old in (world[world.members[0]].path / "out").glob("*.pt"):
        world.delete(world.members[0], old)
    yield
    yield from world.writing(world.members[0], f"out/epoch_{step}.pt", archive(step))


def hugging_face(world, step):
    first, folder = world.members[0], f"out/checkpoint-{step}"
    yield from world.writing(first, f"{folder}/config.json", b"{}")
    for name in ("pytorch_model.bin", "training_args.bin", "optimizer.pt"):
        yield from world.writing(first, f"{folder}/{name}", archive(step))
    for rank, node in enumerate(world.members):
        yield from world.writing(node, f"{folder}/rng_state_{rank}.pth", archive(step))
    yield from world.writing(first, f"{folder}/trainer_state.json", b'"step=%04d"' % step)
    for old in sorted(world[first].path.glob("out/checkpoint-*"), key=lambda path: int(path.name[11:]))[:-2]:
        world.delete(first, old)
        yield


def distributed(world, step, folder=None):
    folder, parts = folder or f"out/step_{step}", [f"__{rank}_0.distcp" for rank in range(len(world.members))]
    for node, part in zip(reversed(world.members), reversed(parts), strict=True):
        yield from world.writing(node, f"{folder}/{part}", archive(step))
    yield from world.writing(world.members[0], f"{folder}/.metadata", f"step={step:04} {' '.join(parts)}.".encode())


def distributed_in_place(world, step):
    yield from distributed(world, step, "out")


STYLES = {
    in_place: ["snapshot.pt"],
    unknown_format: ["out/state"],
    pair_in_place: ["out/model.pt", "out/optimizer.pt"],
    two_folders: ["out/model/weights.pt", "out/optim/state.pt"],
    state_then_model: ["out/state.json", "out/model.pt"],
    write_then_rename: ["out/last.ckpt"],
    delete_then_write: ["out/epoch_{}.pt"],
    hugging_face: [
        f"out/checkpoint-{{}}/{name}" for name in ("pytorch_model.bin", "optimizer.pt", "trainer_state.json")
    ],
    distributed: ["out/step_{}/.metadata"],
    distributed_in_place: ["out/.metadata"],
}


def resumed_step(style, contents):
    """The step that a script would resume from. It takes the newest checkpoint, which must be whole."""
    numbered = [int(number) for path in contents for number in re.findall(r"^out/[a-z]+[_-](\d+)", path)]
    paths = [path.format(max(numbered, default=0)) for path in STYLES[style]]
    if paths[0].endswith(".metadata"):
        parts = contents[paths[0]].decode().rstrip(".").split()[1:]
        paths += [f"{os.path.dirname(paths[0])}/{part}" for part in parts]
    (step,) = {int(contents[path].partition(b"step=")[2][:4]) for path in paths}
    assert all(contents[path] == archive(step) for path in paths if contents[path].startswith(b"PK"))
    return step
