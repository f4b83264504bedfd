"""A data-parallel Torch trainer that resumes exactly, and under another world size within rounding.

sameloss check -- torchrun --nproc-per-node 2 examples/trainers/torch_ddp.py {dir}

From three ranks up, rounding follows a resume: DDP sums its first gradients in another order.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS, SAVE_EVERY, SAMPLES, BATCH = 100, 4, 60, 12
checkpoint = Path(sys.argv[1]) / "checkpoint.pt"

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, targets = torch.randn(SAMPLES, 16), torch.randn(SAMPLES, 1)
# With dropout, each rank would have to save its own random state too.
layers = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

done = 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    done = saved["step"]

for step in range(done + 1, STEPS + 1):
    # The global batch does not depend on the world size. Each rank takes its share.
    epoch, start = divmod((step - 1) * BATCH, SAMPLES)
    order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
    rows = order[start : start + BATCH][rank::world]
    batch = inputs[rows], targets[rows]

    loss = nn.functional.mse_loss(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()

    if step % SAVE_EVERY == 0 and rank == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        draft = checkpoint.with_suffix(".new")
        torch.save(state | {"step": step}, draft)
        draft.replace(checkpoint)

dist.destroy_process_group()
