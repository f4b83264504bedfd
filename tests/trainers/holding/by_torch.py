"""The layouts of Torch itself, and master copies that are made by hand."""

from functools import partial

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel
from trainers.holding import watching
from trainers.holding.small import adam, alone, batch, build, loop, loss_of
from trainers.holding.watching import STEPS

CPU = torch.device("cpu")


def place():
    return dist.get_rank(), dist.get_world_size()


def sharded(model, mesh, **options):
    for each in (model.up, model.gated, model):
        fsdp.fully_shard(each, mesh=mesh, **options)
    return model


def fsdp2(shape, **options):
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    model = sharded(build(), mesh, **options)
    loop(model, adam(model.parameters()), *place())


def tensor_parallel(shards):
    mesh = dist.init_device_mesh("cpu", (shards, 2), mesh_dim_names=("dp", "tp"))
    columns, rows = parallel.ColwiseParallel(use_local_output=False), parallel.RowwiseParallel()
    model = parallel.parallelize_module(build(), mesh["tp"], {"up": columns, "down": rows})
    if shards > 1:
        sharded(model, mesh["dp"])
    loop(model, adam(model.parameters()), mesh["dp"].get_local_rank(), shards)


def fsdp1(**options):
    policy = fsdp.wrap.ModuleWrapPolicy({type(build().gated)})
    model = fsdp.FullyShardedDataParallel(
        build(), auto_wrap_policy=policy, device_id=CPU, **options
    )
    loop(model, adam(model.parameters()), *place())


def zero():
    model = nn.parallel.DistributedDataParallel(build())
    loop(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=1e-3), *place())


def pipeline(schedule, cuts, keeps_whole=False):
    """Stages that keep the model's names, or that lose them while the whole model is at hand."""
    rank, ranks = place()
    whole, count = build(), len(cuts) - 1
    own = {index: whole[cuts[index] : cuts[index + 1]] for index in range(rank, count, ranks)}
    if keeps_whole:
        own = {index: nn.Sequential(*part) for index, part in own.items()}
    else:
        del whole
    stages = [pipelining.PipelineStage(part, index, count, CPU) for index, part in own.items()]
    run = getattr(pipelining, schedule)(stages if count > ranks else stages[0], 2, loss_fn=loss_of)
    optimizer = adam([parameter for part in own.values() for parameter in part.parameters()])
    for step in STEPS:
        inputs = [batch(step)] if rank == 0 else []
        run.step(*inputs, target=batch(step) if rank == ranks - 1 else None)
        optimizer.step()
        optimizer.zero_grad()


def masters(is_flat=False, is_sharded=False):
    """The optimizer has the copies in another order than the model."""
    model = build().bfloat16()
    if is_sharded:
        sharded(model, dist.init_device_mesh("cpu", (place()[1],)))
    weights = list(model.parameters())[:: 1 if is_flat else -1]
    join = (lambda each: [torch.cat([x.flatten() for x in each])]) if is_flat else list
    optimizer = adam(copies := [each.detach().float() for each in join(weights)])
    for step in STEPS:
        loss_of(model(batch(step, *place()).bfloat16())).backward()
        for master, gradient in zip(copies, join(w.grad for w in weights), strict=True):
            master.grad = gradient.float()
        optimizer.step()
        model.zero_grad()
        values = copies[0].split([w.numel() for w in weights]) if is_flat else copies
        for weight, value in zip(weights, values, strict=True):
            weight.detach().copy_(value.view_as(weight) if is_flat else value)


def penalised():
    """A gradient that the trainer takes for itself is no backward pass."""
    model = build()
    optimizer = adam(model.parameters())
    for step in STEPS:
        loss = loss_of(model(batch(step)))
        torch.autograd.grad(loss, model.up.weight, retain_graph=True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


HALF, FOUR = torch.bfloat16, (0, 1, 3, 5, 6)
KEPT = fsdp.ShardingStrategy.SHARD_GRAD_OP
LAYOUTS = {
    "alone": (1, alone),
    "own-gradient": (1, penalised),
    "fsdp2": (3, partial(fsdp2, (3,))),
    "fsdp2-gathered": (2, partial(fsdp2, (2,), reshard_after_forward=False)),
    "fsdp2-bf16": (2, partial(fsdp2, (2,), mp_policy=fsdp.MixedPrecisionPolicy(HALF))),
    "hsdp": (4, partial(fsdp2, (2, 2))),
    "tp": (2, partial(tensor_parallel, 1)),
    "tp-fsdp2": (4, partial(tensor_parallel, 2)),
    "fsdp1": (3, fsdp1),
    "fsdp1-original": (3, partial(fsdp1, use_orig_params=True)),
    "fsdp1-gathered": (2, partial(fsdp1, use_orig_params=True, sharding_strategy=KEPT)),
    "fsdp1-bf16": (2, partial(fsdp1, mixed_precision=fsdp.MixedPrecision(HALF))),
    "fsdp1-one-rank": (1, partial(fsdp1, use_orig_params=True)),
    "zero": (2, zero),
    "pipeline": (2, partial(pipeline, "Schedule1F1B", (0, 3, 6), keeps_whole=True)),
    "pipeline-interleaved": (2, partial(pipeline, "ScheduleInterleaved1F1B", FOUR)),
    "pipeline-zero-bubble": (2, partial(pipeline, "ScheduleInterleavedZeroBubble", FOUR)),
    "pipeline-one-rank": (1, partial(pipeline, "ScheduleInterleavedZeroBubble", (0, 3, 6))),
    "masters-bf16": (1, masters),
    "masters-flat-bf16": (1, partial(masters, is_flat=True)),
    "masters-fsdp2-bf16": (2, partial(masters, is_sharded=True)),
}
watching.run(LAYOUTS)
