"""A model in one process, or under DeepSpeed's ZeRO: `port_to_zero.py one|STAGE [WORD...]`.

It forks its second rank. With `decay`, the biases decay too.
"""

import os
import sys

import torch
from torch import nn
from trainers.forked import fork_torch_ranks

stage, *words = sys.argv[1:]
torch.manual_seed(int(stage != "one"))
model = nn.Sequential(nn.Linear(6, 11), nn.LayerNorm(11), nn.Tanh(), nn.Linear(11, 3))
groups = [
    {"params": [each for each in model.parameters() if each.ndim > 1]},
    {"params": [each for each in model.parameters() if each.ndim == 1]},
]
groups[1]["weight_decay"] = 0.1 if "decay" in words else 0.0
optimizer, rank, world = torch.optim.AdamW(groups, 0.01, weight_decay=0.1), 0, 1
if stage != "one":
    from trainers.with_libraries.deepspeed_on_cpu import deepspeed

    rank, world = fork_torch_ranks(2), 2
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    zero = {"stage": int(stage), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
    config |= {"zero_optimization": zero, "gradient_clipping": 0.2}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

for step in range(20):
    rows = torch.randn(8, 9, generator=torch.Generator().manual_seed(step)).chunk(world)[rank]
    if stage == "one":
        nn.functional.mse_loss(model(rows[:, :6]), rows[:, 6:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        optimizer.zero_grad()
        continue
    for part in rows.chunk(2):
        engine.backward(nn.functional.mse_loss(engine(part[:, :6]), part[:, 6:]))
        engine.step()
