"""The two scripts of the `speed` benchmark: a plain DDP loop, and one on the Hugging Face Trainer.

A sleep stands for a GPU's work, so that two hosts on two cores have the speeds that a case asks for. The second host
gets the extra delays. Each script times itself, and prints `result {json}`.
"""

LOOP = """
import argparse, contextlib, json, os, time, torch, torch.distributed as dist

parser = argparse.ArgumentParser()
for name, default in dict(work=0.05, slower=0.0, loading=0.0, workers=0, passes=1, numbers=1000, steps=20).items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
args = parser.parse_args()
dist.init_process_group("gloo")
is_second = dist.get_rank() == 1

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(args.numbers))

    def forward(self, batch):
        time.sleep(args.work + args.slower * is_second)
        return self.weight.sum() * batch

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(args.loading * is_second)
        return torch.tensor(1.0)

model = torch.nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
batches = iter(torch.utils.data.DataLoader(Data(), batch_size=None, num_workers=args.workers))
times, sums = [], []
for step in range(args.steps):
    for left in reversed(range(args.passes)):
        with model.no_sync() if left else contextlib.nullcontext():
            model(next(batches)).backward()
    optimizer.step()
    optimizer.zero_grad()
    times.append(time.perf_counter())
for _ in range(3):
    time.sleep(args.work)
    dist.barrier()
    began = time.perf_counter()
    dist.all_reduce(torch.ones(args.numbers))
    sums.append(time.perf_counter() - began)
speed = dist.get_world_size() * args.passes * (len(times) - 5) / (times[-1] - times[4])
if not dist.get_rank():
    print("result", json.dumps({"speed": speed, "all_reduce": sorted(sums)[1]}))
dist.barrier()
"""

TRAINER = """
import json, sys, time, torch, torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed

work, steps, times = [*map(float, sys.argv[1:3])], int(sys.argv[3]), []

class Clock(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        times.append(time.perf_counter())

settings = TrainingArguments(
    "out", max_steps=steps, per_device_train_batch_size=2, gradient_accumulation_steps=4, learning_rate=1e-3,
    use_cpu=True, save_strategy="no", report_to="none", disable_tqdm=True, ddp_find_unused_parameters=False,
)
set_seed(0)
config = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
model = LlamaForCausalLM(config)
model.register_forward_pre_hook(lambda *_: time.sleep(work[dist.get_rank()]))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (1000, 16)).tolist()]
Trainer(model, settings, train_dataset=rows, callbacks=[Clock()]).train()
if not dist.get_rank():
    torch.save(torch.nn.utils.parameters_to_vector(model.parameters()).detach(), "weights.pt")
    print("result", json.dumps({"speed": (len(times) - 6) / (times[-1] - times[5])}))
dist.barrier()
"""
