"""The baseline: a plain DistributedDataParallel script with the trainer's model, data and optimizer."""

import json
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankdeck.runner.train.group import RankGroup
from rankdeck.runner.train.options import parse
from rankdeck.runner.train.run import load_task
from rankdeck.runner.train.task import Course
from rankdeck.runner.train.weights import adamw


def main():
    options = parse(sys.argv[1:])
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    task = load_task(options, RankGroup())
    course = Course(options, task.train.ids)
    model = DistributedDataParallel(task.model)
    optimizer = adamw(list(model.parameters()), options.weight_decay)
    records = []
    for step in range(1, course.steps + 1):
        inputs, labels = task.train.load(course.batch(step)[rank::ranks])
        loss = torch.nn.functional.cross_entropy(model(**inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), options.clip)
        for group in optimizer.param_groups:
            group["lr"] = course.learning_rate(step)
        optimizer.step()
        records.append({"step": step, "loss": loss.item(), "time": time.time()})
        if step == 1 and rank == 0:
            print(f"step 1/{course.steps}", flush=True)
    if rank == 0:
        options.output.mkdir(parents=True)
        (options.output / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    # Gloo can deadlock if DDP is the last to let go of the process group.
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
