"""Scripts that save and resume in the usual ways, and know nothing of rankdeck. Each prints where it starts."""

PLAIN_LOOP = """
import os, time, torch, torch.distributed as dist

dist.init_process_group("gloo")
model, step = torch.nn.Linear(4, 1), 0
if os.path.exists("snapshot.pt"):
    snapshot = torch.load("snapshot.pt")
    model.load_state_dict(snapshot["model"])
    step = snapshot["step"]
model = torch.nn.parallel.DistributedDataParallel(model)
print(f"world {dist.get_world_size()} starts at {step}.")
for step in range(step + 1, 10**6):
    model(torch.ones(2, 4)).sum().backward()
    time.sleep(0.1)
    if step % 20 == 0 and dist.get_rank() == 0:
        torch.save({"model": model.module.state_dict(), "step": step}, "snapshot.pt")
        print(f"saved {step}.")
"""

DISTRIBUTED_CHECKPOINT = """
import glob, time, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp

dist.init_process_group("gloo")
state = {f"layer{n}": torch.zeros(1000) for n in range(6)} | {"step": torch.tensor(0)}
if saves := glob.glob("out/step_*"):
    dcp.load(state, checkpoint_id=max(saves, key=lambda name: int(name.rpartition("_")[2])))
assert all(int(value.max()) == int(state["step"]) for value in state.values())
print(f"world {dist.get_world_size()} starts at {int(state['step'])}.")
while True:
    for value in state.values():
        value += 1
    dist.barrier()
    time.sleep(0.1)
    if state["step"] % 20 == 0:
        dcp.save(state, checkpoint_id=f"out/step_{int(state['step'])}")
        print(f"saved {int(state['step'])}.")
"""

HUGGING_FACE = """
import os, time, torch, transformers
from transformers.trainer_utils import get_last_checkpoint

class Model(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.1)
        return {"loss": super().forward(x).square().mean()}

class Tell(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        print(f"world {args.world_size} starts at {state.global_step}.")

    def on_save(self, args, state, control, **_):
        print(f"saved {state.global_step}.")

arguments = transformers.TrainingArguments(
    "out", max_steps=10**5, save_steps=20, save_total_limit=2, use_cpu=True, ddp_backend="gloo", disable_tqdm=True
)
trainer = transformers.Trainer(Model(4, 1), arguments, train_dataset=[{"x": torch.ones(4)}] * 4800, callbacks=[Tell()])
trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if os.path.isdir("out") else None)
"""

LIGHTNING = """
import os, time, torch, lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def on_train_start(self):
        print(f"world {self.trainer.world_size} starts at {self.global_step}.")

    def on_save_checkpoint(self, checkpoint):
        print(f"saved {checkpoint['global_step']}.")

    def training_step(self, batch):
        time.sleep(0.1)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

saving = lightning.pytorch.callbacks.ModelCheckpoint("out", every_n_train_steps=20, save_last=True)
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", devices=1, num_nodes=int(os.environ["WORLD_SIZE"]), max_steps=10**5,
    callbacks=[saving], logger=False, enable_progress_bar=False,
)
last = "out/last.ckpt"
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4800, 4)), ckpt_path=last if os.path.exists(last) else None)
"""
