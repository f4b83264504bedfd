"""DeepSpeed's optimizers, each with two groups of parameters, and its pipeline."""

from functools import partial

import torch.distributed as dist
from torch import nn
from trainers.holding import watching
from trainers.holding.small import adam, alone, batch, build, loop, loss_of
from trainers.holding.watching import STEPS
from trainers.with_libraries.deepspeed_on_cpu import deepspeed


def zero(stage, half=False, groups=1, **more):
    rank, ranks, model = dist.get_rank(), dist.get_world_size(), build()
    sizes = {"reduce_bucket_size": 100, "allgather_bucket_size": 100}
    config = {
        "train_batch_size": 12,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": half},
        "zero_optimization": {"stage": stage, **sizes, **more.pop("zero", {})},
    }
    weights = list(model.parameters())
    optimizer = adam([{"params": weights[index::groups]} for index in range(groups)])
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config | more)[0]
    for step in STEPS:
        rows = batch(step, rank, ranks)
        engine.backward(loss_of(engine(rows.bfloat16() if half else rows)))
        engine.step()


def numbered():
    model = nn.Sequential(*build())
    loop(model, adam(model.parameters()))


def pipeline():
    deepspeed.init_distributed("gloo")
    model = deepspeed.PipelineModule(list(build()), 2, loss_fn=loss_of, partition_method="uniform")
    config = {"train_batch_size": 12, "gradient_accumulation_steps": 2, "gradient_clipping": 0.0}
    engine = deepspeed.initialize(model=model, optimizer=adam(model.parameters()), config=config)[0]
    for step in STEPS:
        engine.train_batch((rows, rows) for rows in batch(step).chunk(2))


SUB_GROUPS = {"sub_group_size": 30, "stage3_param_persistence_threshold": 6}
LAYOUTS = {
    "alone": (1, alone),
    "numbered": (1, numbered),
    "zero0-bf16": (2, partial(zero, 0, True)),
    "zero1": (3, partial(zero, 1)),
    "zero1-bf16": (2, partial(zero, 1, True, 2, data_types={"grad_accum_dtype": "fp32"})),
    "zero2-groups": (3, partial(zero, 2, groups=2)),
    "zero2-bf16": (2, partial(zero, 2, True)),
    "zero3": (3, partial(zero, 3)),
    "zero3-groups": (2, partial(zero, 3, groups=2, zero=SUB_GROUPS)),
    "zero3-bf16": (3, partial(zero, 3, True)),
    "pipeline": (2, pipeline),
}
watching.run(LAYOUTS)
