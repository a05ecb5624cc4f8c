"""The trainer's memory as its data grows tenfold."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

USUAL_MEGABYTES = 10
_WORDS = [f"word{number}" for number in range(500)]


def _save_model(folder):
    import tokenizers
    import transformers

    transformers.logging.disable_progress_bar()
    vocabulary = {word: number for number, word in enumerate(["</s>", *_WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="</s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(folder)


def _peak(folder, megabytes):
    """Peak bytes of the whole process, pages that it has mapped from disk included."""
    chooser, data, output = random.Random(0), folder / "data.jsonl", folder / f"output-{megabytes}"
    with data.open("w") as file:
        while file.tell() < megabytes * 10**6:
            print(json.dumps({"text": " ".join(chooser.choices(_WORDS, k=400))}), file=file)
    flags = ["--model", folder, "--dataset", data, "--output", output, "--seq-len", 256, "--max-steps", 5]
    command = [sys.executable, "-m", "rankdeck.runner.train", *map(str, flags), "--eval-samples", "8"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])["ranks"][0]["peak_memory"]


def flat_memory(_):
    print("\nFive steps on JSON Lines of plain text.\n\n| Data, MB | Peak memory, MB | Seconds |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        _save_model(name)
        for megabytes in (USUAL_MEGABYTES, 10 * USUAL_MEGABYTES):
            start = time.monotonic()
            peak = _peak(Path(name), megabytes)
            print(f"| {megabytes} | {peak / 1e6:.0f} | {time.monotonic() - start:.0f} |", flush=True)
