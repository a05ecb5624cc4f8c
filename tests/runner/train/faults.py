"""Ways to make a rank slow, small or broken. Each is a `prepare` for ranks.start()."""

import os
import resource
import signal
import time

import psutil
import torch

from rankdeck.runner.train import hardware, images, loss, tensorfile
from rankdeck.runner.train.images import SimpleCNN
from rankdeck.runner.train.sync.dense import Dense


def _before_model(hook):
    def on_any_module(module, inputs):
        if isinstance(module, torch.nn.Embedding) or getattr(module, "in_channels", None) == 3:
            hook(len(inputs[0]))

    torch.nn.modules.module.register_module_forward_pre_hook(on_any_module)


def slower_by_rank(rank):
    _before_model(lambda samples: time.sleep(0.004 * rank * samples))


def _change_logits(change):
    forward, calls = SimpleCNN.forward, []

    def changed(model, pixel_values):
        logits = forward(model, pixel_values)
        if not model.training:
            return logits
        calls.append(None)
        return change(model, logits, len(calls))

    SimpleCNN.forward = changed


def nan_in_fifth_pass_of_rank_1(rank):
    _change_logits(lambda _, logits, call: logits * float("nan") if (rank, call) == (1, 5) else logits)


def no_memory_late_in_backward_on_rank_1(rank):
    """By then the gradients of the last layers are already on their way."""

    def change(model, logits, _):
        if rank == 1 and len(logits) > 3:

            def fail(_):
                handle.remove()
                raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

            handle = model.conv1.weight.register_hook(fail)
        return logits

    _change_logits(change)


def no_memory_at_all_on_rank_1(rank):
    if rank == 1:
        _before_model(lambda _: torch.empty(2**60, dtype=torch.uint8))


def no_memory_to_send_on_rank_1(rank):
    if rank == 1:
        Dense.send_next = lambda _: torch.empty(2**60, dtype=torch.uint8)


def gloo_posing_as_nccl(_):
    new_group, all_reduce = torch.distributed.new_group, torch.distributed.all_reduce
    hardware.choose_backend = lambda *_: "nccl"
    torch.distributed.new_group = lambda backend, timeout: new_group(backend="gloo", timeout=timeout)
    torch.distributed.all_reduce = lambda *args, **more: print("all-reduce", flush=True) or all_reduce(*args, **more)


def little_memory(_):
    room = psutil.Process().memory_info().vms + 900 * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (room, room))


def full_disk(_):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def full_disk_on_rank_1(rank):
    if rank == 1:
        full_disk(rank)


def killed_while_saving(_):
    chunks = tensorfile.chunks

    def some_chunks(tensor):
        if tensor.dim() == 2 and os.path.isdir("output"):
            os.kill(os.getpid(), signal.SIGKILL)
        return chunks(tensor)

    tensorfile.chunks = some_chunks


def other_first_weights(rank):
    seed = torch.manual_seed
    torch.manual_seed = lambda value: seed(value + rank)


def unlike_nccl_versions(rank):
    able = hardware.Abilities(gpu=False, nccl=True, bf16=False, nccl_version=("2.29.3", "2.29.7")[rank])
    hardware.abilities = lambda _: able


def with_room(sizes, rank):
    """For functools.partial. Each rank has that many bytes of main memory."""
    hardware.free_main_memory = lambda with_swap=False: sizes[rank]


def no_memory_for_two_samples_on_rank_1(rank):
    def refuse(module, inputs):
        if rank == 1 and type(module).__name__ == "LlamaMLP" and inputs[0].shape[0] > 1 and inputs[0].shape[1] > 4:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    torch.nn.modules.module.register_module_forward_pre_hook(refuse)


def no_memory_without_checkpointing(_):
    def refuse(module, inputs):
        is_layer = type(module).__name__ == "LlamaDecoderLayer"
        if is_layer and module.training and not module.gradient_checkpointing and inputs[0].shape[1] > 4:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    torch.nn.modules.module.register_module_forward_pre_hook(refuse)


def small_slices_of_logits(_):
    loss.SLICE_LOGITS = 2000


def no_cache_of_images(_):
    images._MOST_CACHED = 0
