"""Training loops as users write them. A sleep stands for a slow GPU or loader."""

import contextlib
import copy
import pickle
import threading
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

DELAY = 0.1


class Numbers(Dataset):
    def __init__(self, delay=0.0):
        self.delay = delay

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(self.delay)
        return torch.arange(32.0).view(4, 8).add(index).sin()


class Net(torch.nn.Module):
    def __init__(self, delay=0.0, reentrant=False):
        super().__init__()
        self.delay, self.reentrant = delay, reentrant
        self.first, self.norm, self.last = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)

    def forward(self, batch):
        if self.delay:
            time.sleep(self.delay)
        hidden = (
            checkpoint(self.first, batch.requires_grad_(), use_reentrant=True) if self.reentrant else self.first(batch)
        )
        return self.last(self.norm(hidden))


def begin(**options):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    return Net(**options)


def weights(*models):
    return torch.cat([each.detach().flatten() for model in models for each in model.parameters()])


def open_fixes(rank, width):
    from rankdeck.runner.rank.hooks.timing import stopwatch

    dist.init_process_group("gloo")
    model = DistributedDataParallel(torch.nn.Linear(width, width))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        model(torch.ones(width)).sum().backward()
        optimizer.step()
    return stopwatch._setup().fixes


def slow_somewhere(rank, where, wrap=DistributedDataParallel, reentrant=False):
    """Rank 1 is slow, or with `link` the sum of the gradient."""
    late = DELAY * rank
    model = wrap(begin(delay=late * (where == "compute"), reentrant=reentrant))
    if where == "link":

        def slowly(_, bucket):
            arrived = torch.futures.Future()
            threading.Timer(DELAY, arrived.set_result, [bucket.buffer()]).start()
            return arrived

        model.register_comm_hook(None, slowly)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _, batch in zip(range(12), DataLoader(Numbers(late * (where == "loader")), batch_size=None), strict=False):
        model(batch).square().mean().backward()
        optimizer.step()


def sharded(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    slow_somewhere(rank, "loader", lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))))


def demanding(rank, broken=False):
    """Two models and optimizers, accumulation, a GradScaler that skips, a closure, and copies of a model."""
    nets = [begin(), Net()]
    first, second = map(DistributedDataParallel, nets)
    adam, sgd = torch.optim.Adam(first.parameters()), torch.optim.SGD(second.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", 8)
    batches = iter(DataLoader(Numbers(), batch_size=None, num_workers=1, multiprocessing_context="fork"))
    for step in range(12):
        if broken and step == 5:
            from rankdeck.runner.rank.hooks.timing import HostTimer

            HostTimer.mark = None
        for last in (False, True):
            with contextlib.nullcontext() if last else first.no_sync():
                loss = second(first(next(batches) + rank)).square().mean()
                scaler.scale(loss * (float("inf") if step == 6 else 1)).backward()
        for optimizer in (adam, sgd):
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        with torch.no_grad():
            first(next(batches))
    assert b"rankdeck" not in pickle.dumps([first, copy.deepcopy(second), adam])
    return weights(*nets)


def compiled(rank, outside, with_update):
    """The weights, and the size of each graph that was compiled."""
    graphs = []

    def backend(graph, _):
        graphs.append(len(graph.graph.nodes))
        return graph.forward

    net = begin()
    if outside:
        model = torch.compile(DistributedDataParallel(net), backend=backend)
    else:
        model = DistributedDataParallel(torch.compile(net, backend=backend, fullgraph=True))
    optimizer = torch.optim.Adam(model.parameters())
    update = torch.compile(lambda: optimizer.step(), backend=backend, disable=not with_update)
    for _, batch in zip(range(10), DataLoader(Numbers(), batch_size=None), strict=False):
        model(batch + rank).square().mean().backward()
        update()
    return weights(net), graphs


def compiled_backward(rank):
    """The number of graphs, where the compiled function also calls `backward`."""
    graphs, model = [], DistributedDataParallel(begin().last)
    passes = torch.compile(lambda x: model(x).sum().backward(), backend=lambda each, _: graphs.append(each) or each)
    passes(torch.ones(8))
    return len(graphs)


def python_reducer(rank):
    """A gradient from DDP's other reducer, whose whole backward pass is one graph."""
    torch._dynamo.config.optimize_ddp = "python_reducer"
    model = DistributedDataParallel(begin().last)
    loss = model(torch.ones(8) + rank).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    return model.module.weight.grad.tolist()
