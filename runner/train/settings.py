"""The settings that decide what is learnt: ranks must share them, and a checkpoint must match them."""

from collections.abc import Mapping
from typing import Any

from .errors import UsageError
from .group import RankGroup
from .options import Options
from .task import TEXT_READING, Course, Task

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


def was_read_otherwise(stored: Settings, now: Settings) -> bool:
    """Whether a checkpoint has this run's settings, but comes from a release that made other samples of text.

    Then neither the samples nor the number of steps that follows from them can be compared.
    """
    excused = {name: stored.get(name) for name in ("--dataset", "--max-steps") if name in now}
    is_older = now["--dataset"].endswith(TEXT_READING) and not str(stored.get("--dataset")).endswith(TEXT_READING)
    return is_older and stored == now | excused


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
