"""The Hugging Face Trainer teaches a tiny Llama to count. Nothing is downloaded."""

import argparse
import gc

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, set_seed

VOCABULARY = 64


def counting(start: int) -> dict[str, list[int]]:
    tokens = [(start + offset) % VOCABULARY for offset in range(16)]
    return {"input_ids": tokens, "labels": tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    settings = TrainingArguments(
        output_dir="output",
        max_steps=args.steps,
        per_device_train_batch_size=8,
        learning_rate=3e-3,
        logging_steps=10,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to="none",
    )
    set_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    model = AutoModelForCausalLM.from_config(config)
    trainer = Trainer(model=model, args=settings, train_dataset=[counting(start) for start in range(512)])
    trainer.train()
    trainer.save_model("output/final")
    print(f"rank {settings.process_index} of {settings.world_size} is done")
    # Gloo can deadlock if DDP is the last to let go of the process group.
    accelerator = trainer.accelerator
    del trainer
    accelerator.free_memory()
    gc.collect()
    accelerator.end_training()


if __name__ == "__main__":
    main()
