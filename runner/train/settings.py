"""The settings that decide what is learnt: ranks must share them, and a checkpoint must match them."""

from collections.abc import Mapping
from typing import Any

from .errors import UsageError
from .group import RankGroup
from .options import Options
from .task import DATE_FIXED, READ_IN_FULL, Course, Task

Settings = dict[str, Any]


def learning_settings(options: Options, task: Task) -> Settings:
    settings: Settings = {
        "--model": task.identity,
        "--dataset": f"{len(task.train.ids)} training samples with checksum {task.train.fingerprint}",
        "--global-batch-size": options.global_batch_size,
        "--lr": options.lr,
        "--warmup-steps": options.warmup_steps,
        "--schedule": options.schedule,
        "--weight-decay": options.weight_decay,
        "--clip": options.clip,
        "--seed": options.seed,
        "--lora": options.lora,
    }
    if options.schedule != "constant":
        # Only a constant rate lets a run be extended without changing the steps already taken.
        settings["--max-steps"] = Course(options, task.train.ids).steps
    if options.lora:
        settings |= {
            "--load-in-4bit": options.load_in_4bit,
            "--lora-r": options.lora_r,
            "--lora-alpha": options.lora_alpha,
            "--lora-dropout": options.lora_dropout,
            "--lora-targets": options.lora_targets,
        }
    return settings


def can_resume(stored: Settings, now: Settings) -> bool:
    """Whether a checkpoint's settings are this run's.

    Early checkpoints have their own day's date in the checksum of dated chats, so only the count can be compared.
    """
    before, data = str(stored.get("--dataset")), now["--dataset"]
    dated = data.endswith(DATE_FIXED) and not before.endswith(DATE_FIXED) and before.split()[:1] == data.split()[:1]
    return stored == now | ({"--dataset": before} if dated else {})


def differs_only_by_reading(stored: Settings, now: Settings) -> bool:
    """Whether a checkpoint of the first release may be of this run, although its samples are others.

    That release read less of some rows. So the samples, and the steps that their number gives, cannot be compared.
    """
    excused = {name: stored.get(name) for name in ("--dataset", "--max-steps") if name in now}
    return READ_IN_FULL in now["--dataset"] and stored == now | excused


def differences(one: Mapping[str, Any], other: Mapping[str, Any], one_place: str, other_place: str) -> str:
    return "; ".join(
        f"{name} is {one.get(name, 'unset')} {one_place} but {other.get(name, 'unset')} {other_place}"
        for name in {**one, **other}
        if one.get(name) != other.get(name)
    )


def check_ranks_agree(options: Options, task: Task, group: RankGroup) -> None:
    shared = (
        *("epochs", "max_steps", "eval_every", "checkpoint_every", "time_steps", "profile"),
        *("balance", "sync", "powersgd_rank", "diloco_steps"),
    )
    own = learning_settings(options, task)
    own["the held-out data"] = f"{len(task.held_out.ids)} samples with checksum {task.held_out.fingerprint}"
    own |= {f"--{name.replace('_', '-')}": getattr(options, name) for name in shared}
    everyones = group.gather(own)
    for rank, theirs in enumerate(everyones):
        if different := differences(everyones[0], theirs, "on rank 0", f"on rank {rank}"):
            raise UsageError(f"The ranks differ: {different}. Give every node the same files and flags.")
