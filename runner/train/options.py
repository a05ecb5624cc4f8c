"""The trainer's flags."""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from .errors import UsageError

IMAGE_MODELS = ("simple_cnn", "resnet50")
IMAGE_DATASETS = ("synthetic_image", "cifar10", "cifar100")
SYNC_MODES = ("full", "fp16", "powersgd", "diloco")
# torch adds it to a clock that counts nanoseconds in 64 bits.
_LONGEST_TIMEOUT = 10**9


@dataclass(frozen=True)
class Options:
    """The flags with their defaults filled in. No default depends on the number of ranks."""

    model: str
    width: int | None
    lora: bool
    load_in_4bit: bool
    lora_r: int
    lora_alpha: int
    lora_dropout: float
    lora_targets: str | None
    dataset: list[str]
    dataset_config: str | None
    text_column: str | None
    prompt_column: str | None
    completion_column: str | None
    ignore_columns: list[str]
    show_data: int | None
    seq_len: int | None
    image_size: int | None
    eval_dataset: list[str] | None
    eval_samples: int | None
    eval_every: int | None
    epochs: float
    max_steps: int | None
    global_batch_size: int
    batch_size: int
    lr: float
    warmup_steps: int
    schedule: str
    weight_decay: float
    clip: float
    seed: int
    precision: str
    gradient_checkpointing: bool
    split: str | None
    balance: bool
    sync: str
    powersgd_rank: int
    diloco_steps: int
    backend: str
    timeout: float
    output: Path
    checkpoint_every: int | None
    checkpoint_seconds: float
    keep_checkpoints: int
    profile: bool
    time_steps: int | None
    show_memory: bool
    eval_only: bool
    generate: str | None
    max_new_tokens: int
    temperature: float

    @property
    def trains(self) -> bool:
        return not self.eval_only and self.generate is None

    @property
    def trains_images(self) -> bool:
        return self.model in IMAGE_MODELS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. For the flags, run: python -m rankdeck.runner.train --help")


def _number(kind: type, wanted: str, accepts: Callable[[float], bool]) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            value: float = kind(text)
        except ValueError:
            value = math.nan
        if not (abs(value) < 2**63 and accepts(value)):
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")
        return value

    return convert


_COUNT = _number(int, "a whole number above 0", lambda value: value > 0)
_WHOLE = _number(int, "a whole number, 0 or more", lambda value: value >= 0)
_POSITIVE = _number(float, "a number above 0", lambda value: value > 0)
_AMOUNT = _number(float, "a number, 0 or more", lambda value: value >= 0)
_FRACTION = _number(float, "at least 0 and below 1", lambda value: 0 <= value < 1)


def _model_flags(parser: _Parser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        default="simple_cnn",
        help="simple_cnn (default), resnet50, bert, gpt2, or a causal language model's name or folder",
    )
    add("--width", type=_COUNT, help="channels of simple_cnn (32); hidden size of bert and gpt2 (768)")
    add("--lora", action="store_true", help="train LoRA adapters and freeze the model")
    add("--load-in-4bit", action="store_true", help="quantise the frozen model to NF4; implies --lora")
    add("--lora-r", type=_COUNT, default=16, help="rank of the adapters (16)")
    add("--lora-alpha", type=_COUNT, default=32, help="scale of the adapters (32)")
    add("--lora-dropout", type=_FRACTION, default=0.0, help="dropout in the adapters (0)")
    add("--lora-targets", help="module names with commas, or all-linear (q_proj,v_proj or equivalents)")


def _data_flags(parser: _Parser) -> None:
    add = parser.add_argument_group("data").add_argument
    add(
        "--dataset",
        nargs="+",
        help="synthetic_image, synthetic_text, cifar10, cifar100, files, a folder or a datasets name",
    )
    add("--dataset-config", help="the configuration of a datasets name")
    add("--text-column", help="the column that holds plain text (text)")
    add("--prompt-column", help="the column that holds the prompt (prompt)")
    add("--completion-column", help="the column that holds the answer (completion)")
    add("--ignore-columns", nargs="+", default=[], metavar="NAME", help="columns to read as if they were absent")
    add("--show-data", type=_COUNT, metavar="N", help="print N samples as the model will see them, and exit")
    add("--seq-len", type=_COUNT, help="the most tokens in a sample (512; synthetic_text 128)")
    add("--image-size", type=_COUNT, help="side to which images are scaled (32; 224 for resnet50 on a folder)")
    add("--eval-dataset", nargs="+", help="held-out data (a part of --dataset)")
    add("--eval-samples", type=_WHOLE, help="held-out samples (5%% of the data, at most 512); 0 for none")
    add("--eval-every", type=_COUNT, metavar="STEPS", help="evaluate this often (at the start and the end)")


def _training_flags(parser: _Parser) -> None:
    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=_POSITIVE, default=1.0, help="passes over the data (1)")
    add("--max-steps", type=_COUNT, help="steps to train; overrides --epochs")
    add("--global-batch-size", type=_COUNT, help="samples a step over all ranks (images 128, text 32)")
    add("--batch-size", type=_COUNT, help="the most samples in one forward pass (images 128, text 8)")
    add("--lr", type=_POSITIVE, help="AdamW's learning rate (LoRA 2e-4, full fine-tune 2e-5, else 1e-3)")
    add("--warmup-steps", type=_WHOLE, default=10, help="steps over which the rate rises (10)")
    add("--schedule", choices=("constant", "linear", "cosine"), default="constant", help="(constant)")
    add("--weight-decay", type=_AMOUNT, default=0.0, help="applied to matrices only (0)")
    add("--clip", type=_AMOUNT, default=1.0, help="largest gradient norm (1); 0 for no clipping")
    add("--seed", type=_WHOLE, default=0, help="fixes the first weights and the order of samples (0)")
    add("--precision", choices=("auto", "bf16", "fp16", "fp32"), default="auto", help="(auto)")
    add("--gradient-checkpointing", action="store_true", help="recompute activations to save memory")


def _cluster_flags(parser: _Parser) -> None:
    add = parser.add_argument_group("cluster").add_argument
    add("--split", choices=("layers",), help="give each rank a part of a language model that fits on none")
    add("--balance", action=argparse.BooleanOptionalAction, default=True, help="give faster ranks more (on)")
    add("--sync", choices=("auto", *SYNC_MODES), default="auto", help="what crosses the network (auto)")
    add("--powersgd-rank", type=_COUNT, default=4, help="rank of the compressed gradient (4)")
    add("--diloco-steps", type=_COUNT, default=25, help="local steps between exchanges (25)")
    add("--backend", choices=("auto", "nccl", "gloo"), default="auto", help="(auto)")
    add("--timeout", type=_POSITIVE, default=1800.0, metavar="SECONDS", help="longest wait for a peer (1800)")


def _output_flags(parser: _Parser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--output", type=Path, default=Path("output"), help="where results go and resume from (output)")
    add("--checkpoint-every", type=_COUNT, metavar="STEPS", help="also save every so many steps")
    add("--checkpoint-seconds", type=_POSITIVE, default=300.0, metavar="SECONDS", help="save this often (300)")
    add("--keep-checkpoints", type=_COUNT, default=3, help="how many stay on each node (3)")
    add("--profile", action="store_true", help="write a torch.profiler trace for each rank")
    add("--time-steps", type=_COUNT, metavar="N", help="only time N steps, for `rankdeck plan`")
    add("--show-memory", action="store_true", help="only print the bytes that a language model needs, and has here")


def _trying_flags(parser: _Parser) -> None:
    add = parser.add_argument_group("trying a language model or a final/, with no training").add_argument
    add("--eval-only", action="store_true", help="print the loss and accuracy on the held-out data")
    add("--generate", metavar="FILE", help="print an answer to each prompt in a file of any form of --dataset")
    add("--max-new-tokens", type=_COUNT, default=256, help="the most tokens in an answer (256)")
    add("--temperature", type=_AMOUNT, default=0.0, help="above 0, answers are sampled; else greedy (0)")


def _fill_defaults(flags: argparse.Namespace) -> None:
    images = flags.model in IMAGE_MODELS
    flags.lora = flags.lora or flags.load_in_4bit
    flags.timeout = min(flags.timeout, _LONGEST_TIMEOUT)
    flags.output = flags.output.expanduser()
    if flags.generate is not None:
        flags.dataset = [flags.generate]
    elif flags.eval_only:
        flags.dataset = flags.dataset or flags.eval_dataset
    if flags.dataset is None:
        if not images and flags.model not in ("bert", "gpt2"):
            raise UsageError(f"--model {flags.model} needs --dataset: files, a datasets name or synthetic_text.")
        flags.dataset = ["synthetic_image" if images else "synthetic_text"]
    flags.global_batch_size = flags.global_batch_size or (128 if images else 32)
    flags.batch_size = flags.batch_size or (128 if images else 8)
    if flags.lr is None:
        flags.lr = 2e-4 if flags.lora else 1e-3 if images or from_scratch(flags.model, flags.dataset) else 2e-5


def from_scratch(model: str, dataset: list[str]) -> bool:
    """Whether a language model starts from random weights, with no download."""
    return model in ("bert", "gpt2") and dataset == ["synthetic_text"]


def _check(options: Options) -> None:
    model, dataset, images = options.model, options.dataset, options.trains_images
    scratch = from_scratch(model, dataset)
    mistakes = [
        (options.eval_only and options.generate is not None, "Give --eval-only or --generate, not both."),
        (
            not options.trains and (images or scratch or model == "bert"),
            "--eval-only and --generate need a trained language model: give its name, or output/final, in --model.",
        ),
        (options.generate in ("", "synthetic_text"), "--generate needs a file of prompts."),
        (
            not options.trains and options.time_steps is not None,
            "--time-steps times training, so it cannot time --eval-only or --generate.",
        ),
        (images and "synthetic_text" in dataset, f"--model {model} trains on images, not synthetic_text."),
        (images and len(dataset) > 1, f"--model {model} takes one --dataset."),
        (
            not images and dataset[0] in IMAGE_DATASETS,
            f"--dataset {dataset[0]} holds images. Use --model simple_cnn or resnet50.",
        ),
        (model == "bert" and not scratch, "--model bert trains on synthetic_text only."),
        (
            options.lora and (images or scratch),
            f"LoRA needs a pretrained language model, and {model} starts from random weights here.",
        ),
        (
            options.gradient_checkpointing and images,
            "--gradient-checkpointing is for language models. Lower --batch-size instead.",
        ),
        (
            options.width is not None and model != "simple_cnn" and not scratch,
            "--width is for simple_cnn, and for bert and gpt2 on synthetic_text.",
        ),
        (scratch and (options.width or 64) % 64 != 0, f"--width of {model} must be a multiple of 64."),
        (
            options.show_data is not None and (images or dataset == ["synthetic_text"]),
            "--show-data shows text: give a language model in --model, and its data in --dataset.",
        ),
        (options.show_memory and images, "--show-memory is for language models."),
        (
            options.split is not None and (images or model == "bert"),
            f"--split layers cannot split {model}: it is for causal language models. Train it without --split.",
        ),
        (
            options.split is not None and options.time_steps is not None,
            "--time-steps times one node alone, so it cannot time a job with --split layers.",
        ),
        (options.seq_len == 1, "--seq-len must be at least 2."),
        ((options.image_size or 4) < 4, "--image-size must be at least 4."),
        (
            (options.prompt_column is None) != (options.completion_column is None) and not options.generate,
            "Give --prompt-column and --completion-column together.",
        ),
    ]
    for made, message in mistakes:
        if made:
            raise UsageError(message)


def without_effect(options: Options) -> list[str]:
    if options.split and (options.sync not in ("auto", "full") or options.backend == "nccl"):
        return ["--sync and --backend are not used: with --split layers only hidden states are sent, over Gloo"]
    if options.eval_dataset and options.dataset == ["synthetic_text"]:
        return ["--eval-dataset is not used: synthetic_text holds out a part of itself"]
    spare = (options.eval_dataset or [])[1:] if options.trains_images else []
    return [f"{name} is not used: --model {options.model} takes one --eval-dataset" for name in spare]


def parse(arguments: Sequence[str]) -> Options:
    parser = _Parser(
        prog="python -m rankdeck.runner.train",
        description="Train on mismatched machines over a slow network. Defaults are in brackets.",
        allow_abbrev=False,
    )
    for add_flags in (_model_flags, _data_flags, _training_flags, _cluster_flags, _output_flags, _trying_flags):
        add_flags(parser)
    flags = parser.parse_args(arguments)
    _fill_defaults(flags)
    options = Options(**vars(flags))
    _check(options)
    return options
