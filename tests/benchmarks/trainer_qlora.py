"""A real 4-bit LoRA fine-tune over three hosts, on questions about Python's standard library."""

import importlib
import inspect
import json
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.benchmarks.trainer_hosts import LANGUAGE_MODULES, SLOW_LINK, TRAINER, UNEVEN, three_hosts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODULES = ("os", "math", "operator", "shutil", "inspect", "statistics", "time", "cmath", "logging", "signal")
STEPS = 20


def conversations():
    for module in MODULES:
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine):
            summary = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
            if not name.startswith("_") and 20 < len(summary) < 120:
                question = {"role": "user", "content": f"What does {module}.{name} do?"}
                yield {"messages": [question, {"role": "assistant", "content": summary}]}


def fine_tune():
    model = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    data = "".join(json.dumps(row) + "\n" for row in conversations())
    flags = ["--model", model, "--load-in-4bit", "--dataset", "docs.jsonl", "--eval-samples", 36]
    flags += ["--global-batch-size", 12, "--max-steps", STEPS, "--lr", 0.001, "--warmup-steps", 2]
    # A snapshot's files are links into its repository's folder.
    with three_hosts(LANGUAGE_MODULES, expose=[model.parents[1]]) as hosts:
        for host in hosts.lab.hosts:
            host.write("docs.jsonl", data)
        records = hosts.train(TRAINER, flags, UNEVEN, SLOW_LINK)
    later = records[STEPS // 2 :]
    speed = sum(each["tokens_per_second"] * each["seconds"] for each in later) / sum(each["seconds"] for each in later)
    shares = [sum(each["ranks"][rank]["share"] for each in later) / len(later) for rank in range(3)]
    print(f"\n4-bit LoRA of {MODEL}, {STEPS} steps, speeds 1 : 0.6 : 0.5, 100 Mbit/s.\n")
    print("| Held-out loss before | After | Tokens/s | Shares | Sync |\n|---|---|---|---|---|")
    print(
        f"| {records[0]['initial_eval_loss']:.3f} | {records[-1]['eval_loss']:.3f} | {speed:.0f} "
        f"| {' '.join(f'{share:.0%}' for share in shares)} | {records[-1]['sync']} |"
    )
