"""FSDP2, or with `tp` tensor parallelism, with an average and a schedule. `bf16` mixes precisions.

Its further mistakes are `average`, `data`, `schedule`, `weight` and `decay`.
"""

import copy

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.tensor import parallel
from trainers.resharding import job
from trainers.resharding.job import WORDS
from trainers.resharding.model import adam, build, loss_of


def spread(model, mesh):
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if "bf16" in WORDS else None, torch.float32)
    if "tp" in WORDS:
        for block in (model.first, model.second):
            plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(block, mesh, plan)
    else:
        for each in (model.first, model.second, model):
            fsdp.fully_shard(each, mesh=mesh, mp_policy=policy)
    return model


def more():
    return {"average": average.state_dict(), "schedule": schedule.state_dict(), "batches": batches}


with job.forked_ranks():
    mesh, model = dist.init_device_mesh("cpu", (job.RANKS,)), build()
    average = spread(copy.deepcopy(model).requires_grad_(False), mesh)
    optimizer, batches = adam(spread(model, mesh).parameters()), 0
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: (done + 1) / job.LAST)
    checkpoint = job.Checkpoint(model, optimizer)
    if job.saved_step():
        state = checkpoint.load(**more())
        average.load_state_dict(state["model" if "average" in WORDS else "average"])
        batches = 0 if "data" in WORDS else state["batches"]
        if "schedule" not in WORDS:
            schedule.load_state_dict(state["schedule"])
        if "weight" in WORDS:
            model.norm.reset_parameters()
        if "decay" in WORDS:
            optimizer.param_groups[0]["weight_decay"] = 0.0
        job.lose_moments(optimizer, model.norm.weight)
    for _ in job.steps(lambda folder: checkpoint.save(folder, **more())):
        batches += 1
        loss_of(model, job.texts(batches, "tp" not in WORDS)).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(weight, 0.05)
