"""The baseline: Hugging Face Trainer with peft. It takes the built-in trainer's flags, and so its samples."""

import argparse
import json
import time

import peft
import torch
import transformers

from rankdeck.runner.train import hardware
from rankdeck.runner.train.group import RankGroup
from rankdeck.runner.train.language import read_text
from rankdeck.runner.train.options import parse
from rankdeck.runner.train.task import IGNORED, Course


class Clock(transformers.TrainerCallback):
    def __init__(self, device):
        self.device, self.seconds = device, []

    def on_step_begin(self, *_, **__):
        self.start = time.perf_counter()

    def on_step_end(self, *_, **__):
        hardware.wait_for_device(self.device)
        self.seconds.append(time.perf_counter() - self.start)


def load(options, device, precision):
    four_bit = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=hardware.DTYPES[precision],
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model,
        dtype=hardware.DTYPES[precision],
        device_map={"": device},
        **({"quantization_config": four_bit} if options.load_in_4bit else {}),
    )
    model.config.use_cache = False
    torch.manual_seed(options.seed)
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", r=options.lora_r, lora_alpha=options.lora_alpha, target_modules=["q_proj", "v_proj"]
    )
    return peft.get_peft_model(model, adapters)


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--liger", action="store_true", help="use Liger's kernels, which need a GPU")
    own, flags = parser.parse_known_args()
    options, device = parse(flags), hardware.own_device()
    precision = hardware.choose_precision(options.precision, [hardware.abilities(device)])
    _, samples, _ = read_text(options, RankGroup())
    course = Course(options, samples.ids)
    batches = [course.batch(step) for step in range(1, course.steps + 1)]

    def collate(ids):
        inputs, labels = samples.load(ids)
        # transformers shifts the labels itself.
        return inputs | {"labels": torch.nn.functional.pad(labels[:, :-1], (1, 0), value=IGNORED)}

    arguments = transformers.TrainingArguments(
        output_dir=str(options.output),
        per_device_train_batch_size=options.batch_size,
        gradient_accumulation_steps=options.global_batch_size // options.batch_size,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        use_cpu=device.type == "cpu",
        gradient_checkpointing=options.gradient_checkpointing,
        use_liger_kernel=own.liger,
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    clock, ids = Clock(device), [each for batch in batches for each in batch]
    trainer = transformers.Trainer(load(options, device, precision), arguments, collate, ids, callbacks=[clock])
    trainer.train()
    ranks = [{"peak_memory": hardware.peak_memory(device)}]
    with (options.output / "metrics.jsonl").open("w") as file:
        for batch, seconds, logged in zip(batches, clock.seconds, trainer.state.log_history, strict=False):
            speed = sum(samples.costs(batch)) / seconds
            print(json.dumps({"loss": logged["loss"], "tokens_per_second": speed, "ranks": ranks}), file=file)


if __name__ == "__main__":
    main()
