"""Language models, trained in full or with LoRA."""

import json

from . import hardware
from .footprint import Footprint, must_fit_one_rank, room
from .group import RankGroup
from .lora import with_lora
from .model_source import ModelSource, weight_signs
from .options import Options
from .task import Samples, Task, hold_out
from .text_data import TextData, print_samples
from .tokens import synthetic_text


def language_task(options: Options, group: RankGroup) -> Task:
    source, train, held_out = read_text(options, group)
    must_fit_one_rank(Footprint(source, options, group.precision), options, group)
    model = source.with_random_weights().to(group.device) if source.from_scratch else source.pretrained(group)
    identity = source.identity(weight_signs(model))
    source.prepare_for_training(model)
    if options.lora:
        model = with_lora(model, options)
    return Task(model, identity, train, held_out, lambda final: source.export(model, final))


def read_text(options: Options, group: RankGroup) -> tuple[ModelSource, Samples, Samples]:
    """The model's source, and the training and held-out samples in its tokens."""
    if options.dataset == ["synthetic_text"]:
        source = ModelSource(options)
        words = source.config.get_text_config().vocab_size
        return source, *hold_out(synthetic_text(words, source.length, masked=options.model == "bert"), None, options)
    data, source = TextData(options, quiet=group.rank > 0), ModelSource(options)
    samples = data.training(source.tokenizer, source.length)
    return source, *hold_out(samples, data.held_out(source.tokenizer, source.length), options)


def show_data(options: Options, count: int) -> None:
    data, source = TextData(options, quiet=False), ModelSource(options)
    print_samples(data.training(source.tokenizer, source.length), source.tokenizer, count)


def show_memory(options: Options) -> None:
    """Print the bytes that the whole model needs, and those that a rank has here. The doctor reads this."""
    device = hardware.own_device()
    precision = hardware.choose_precision(options.precision, [hardware.abilities(device)])
    footprint = Footprint(ModelSource(options), options, precision)
    print("memory", json.dumps({"needed": footprint.total, "free": room(device)}))
