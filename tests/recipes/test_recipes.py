"""The jobs of docs/recipes.md, read from that page: each trains on two hosts, loses one, and resumes on the other.

The models are tiny, and the options for the CPU and for frequent saves are appended to the page's command.
"""

import json
import re
from pathlib import Path

import pytest
import tomli
import tomli_w

from rankdeck.runner.config import parse_config
from tests.lab import wait_until
from tests.runner.train.conftest import tiny_llama  # noqa: F401

from .environments import python_with

PAGE = Path(__file__).parents[2] / "docs/recipes.md"
TABLES = "\n".join(re.findall(r"```toml\n(.*?)```", PAGE.read_text(), re.DOTALL))
ROWS = "".join(json.dumps({"text": f"{n} and {n + 1} make {2 * n + 1}."}) + "\n" for n in range(64))
# Options of TrainingArguments. The run is stopped long before its last step.
SMALL = {"use_cpu": "true", "bf16": "false", "max_steps": 100000, "save_steps": 50, "logging_steps": 1}
SMALL |= {"per_device_train_batch_size": 2, "report_to": "none"}
FLAGS = [word for name, value in SMALL.items() for word in (f"--{name}", str(value))]

TRAINER = """
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
rows = [{"input_ids": list(range(n, n + 16)), "labels": list(range(n, n + 16))} for n in range(64)]
trainer = Trainer(AutoModelForCausalLM.from_pretrained("model"), args, train_dataset=rows)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
"""
UNSLOTH = """
from unsloth import FastLanguageModel
from datasets import load_dataset
from transformers import HfArgumentParser
from trl import SFTConfig, SFTTrainer

(args,) = HfArgumentParser(SFTConfig).parse_args_into_dataclasses()
model, tokenizer = FastLanguageModel.from_pretrained("model", max_seq_length=64, load_in_4bit=False)
model = FastLanguageModel.get_peft_model(model, r=4, target_modules=["q_proj", "v_proj"])
trainer = SFTTrainer(model, args, processing_class=tokenizer, train_dataset=load_dataset("data", split="train"))
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
"""
LIGHTNING = """
import hydra, lightning, torch

class Line(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.layer = lr, torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return (self.layer(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)

@hydra.main(version_base="1.3", config_path="../configs", config_name="train")
def main(cfg):
    print("learning rate", cfg.model.lr)
    saves = lightning.pytorch.callbacks.ModelCheckpoint(f"{cfg.trainer.default_root_dir}/checkpoints", save_last=True)
    trainer = hydra.utils.instantiate(cfg.trainer, callbacks=[saves])
    trainer.fit(Line(cfg.model.lr), torch.utils.data.DataLoader(torch.rand(1000, 4)), ckpt_path=cfg.ckpt_path)

main()
"""
LIGHTNING_TRAINER = "{_target_: lightning.Trainer, default_root_dir: '${hydra:runtime.output_dir}', max_epochs: 100000"
LIGHTNING_FILES = {
    "src/train.py": LIGHTNING,
    "configs/train.yaml": "defaults: [_self_, trainer: default]\nckpt_path: null\nmodel: {lr: 0.01}\n",
    "configs/trainer/default.yaml": LIGHTNING_TRAINER + "}",
    "configs/trainer/ddp.yaml": LIGHTNING_TRAINER + ", strategy: ddp, num_nodes: 1, devices: 4}",
}
TRL_FILES = {"sft.yaml": "model_name_or_path: model\ndataset_name: data\nuse_peft: true\n"}
LLAMA_FACTORY_FILES = {
    "sft.yaml": "model_name_or_path: model\nstage: pt\ndo_train: true\nfinetuning_type: lora\ndataset: sums\n"
    "cutoff_len: 16\noverwrite_output_dir: true\noutput_dir: saves\n",
    "data/dataset_info.json": json.dumps({"sums": {"file_name": "train.jsonl", "columns": {"prompt": "text"}}}),
}
RECIPES = {
    "trainer": ((), {"train.py": TRAINER}, FLAGS),
    "trl": (("trl==1.21.0",), TRL_FILES, FLAGS),
    "lightning": (("hydra-core==1.3.8",), LIGHTNING_FILES, []),
    "llamafactory": (("llamafactory==0.9.5",), LLAMA_FACTORY_FILES, [f"{key}={SMALL[key]}" for key in SMALL]),
    "unsloth": (("unsloth==2026.10.9", "unsloth_zoo==2026.12.13"), {"train.py": UNSLOTH}, FLAGS),
}


def install(lab, name, python, files, **keys):
    env = {"HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1, "UNSLOTH_CPU_COMPILE": 0}
    job = tomli.loads(TABLES)["jobs"][name] | {"node_timeout": 10, **keys}
    config = {
        "defaults": {"python": python, "env": env},
        "nodes": {host.name: {} for host in lab.hosts},
        "jobs": {name: job},
    }
    return lab.project({"cluster.toml": tomli_w.dumps(config), "data/train.jsonl": ROWS, **files})


def copy_model(folder, lab):
    for path in folder.iterdir():
        lab.operator.write(f"project/model/{path.name}", "").write_bytes(path.read_bytes())


def all_runs(lab):
    return json.loads(lab.rankdeck("runs", "--json").stdout)["runs"]


def await_run(lab, condition):
    def look():
        (run,) = all_runs(lab)
        assert run["state"] != "failed", lab.rankdeck("logs").stdout[-5000:]
        return condition(run) and run

    try:
        return wait_until(look, 400, "the run to get on")
    except BaseException:
        print(lab.rankdeck("show").stdout, lab.rankdeck("logs").stdout[-5000:])
        raise


def survives_a_lost_node(lab, args):
    lab.rankdeck("run", "--detach", "--", *args, check=True, timeout=300)
    before = await_run(lab, lambda run: run["saves"] and len(run["saves"][-1]["holders"]) == 2)
    assert before["attempt"] == 1 and not before["findings"]
    lab["n2"].power_off()
    lost = await_run(lab, lambda run: run["attempt"] > 1)
    after = await_run(lab, lambda run: run["saves"][-1]["number"] > lost["saves"][-1]["number"] + 1)
    # A save that the loss interrupted is set aside.
    found = {finding["id"] for finding in after["findings"]} - {"shared-kept-aside"}
    assert (after["attempt"], found) == (2, {"node-lost"}), after["findings"]
    # The project's own word: a start from scratch would first print step 0 or 1, or a fraction of an epoch.
    second = lab.rankdeck("logs", "--attempt", "2", "--rank", "0").stdout
    assert float(re.search(r"(?:'epoch': '|\| step |\| iter )([\d.]+)", second)[1]) > 1, second[:3000]


def test_every_job_on_the_page_loads(tmp_path):
    config = parse_config(TABLES, tmp_path / "cluster.toml")
    assert {name for name in config.jobs if config.job(name).launcher == "node"} == {"llamafactory"}
    assert config.jobs.keys() - RECIPES.keys() == {"nanogpt"}


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_survives_a_lost_node_and_resumes(make_lab, tiny_llama, name):  # noqa: F811
    pins, files, args = RECIPES[name]
    python = python_with(*pins) if pins else None
    lab = make_lab(2)
    install(lab, name, python or lab.python, files)
    copy_model(tiny_llama, lab)
    survives_a_lost_node(lab, args)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_trls_own_torchrun_spans_the_nodes(make_lab, tiny_llama):  # noqa: F811
    pins, files, args = RECIPES["trl"]
    lab = make_lab(2)
    install(lab, "trl", python_with(*pins), files, command="trl sft --config sft.yaml --nproc_per_node {{nproc}}")
    copy_model(tiny_llama, lab)
    lab.rankdeck("run", "--detach", "--", "--output_dir", "out", *args, check=True, timeout=300)
    await_run(lab, lambda run: run["saves"])
    assert list(lab["n2"].home.glob("rankdeck/project/out/checkpoint-*/rng_state_1.pth"))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_sweep_reaches_hydra_as_overrides(make_lab):
    pins, files, _ = RECIPES["lightning"]
    lab = make_lab(1)
    install(lab, "lightning", python_with(*pins), files)
    result = lab.rankdeck("run", "--sweep", "model.lr=0.1,0.2", "--", "trainer.max_epochs=0", check=True, timeout=300)
    logs = "".join(lab.rankdeck("logs", run["id"]).stdout for run in all_runs(lab))
    assert sorted(re.findall(r"learning rate (\S+)", logs)) == ["0.1", "0.2"], result.stdout
