"""A Torch trainer that resumes exactly.

sameloss check -- python examples/trainers/torch_plain.py {dir}
"""

import sys
from pathlib import Path

import torch
from torch import nn

STEPS, SAVE_EVERY, SAMPLES, BATCH = 100, 4, 40, 8
checkpoint = Path(sys.argv[1]) / "checkpoint.pt"

torch.manual_seed(0)
inputs, targets = torch.randn(SAMPLES, 16), torch.randn(SAMPLES, 1)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

done = 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    torch.set_rng_state(saved["rng"])
    done = saved["step"]

for step in range(done + 1, STEPS + 1):
    # The order is a function of the step, so there is no loader state to save.
    epoch, start = divmod((step - 1) * BATCH, SAMPLES)
    order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
    rows = order[start : start + BATCH]
    batch = inputs[rows], targets[rows]

    loss = nn.functional.mse_loss(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()

    if step % SAVE_EVERY == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        draft = checkpoint.with_suffix(".new")
        torch.save(state | {"rng": torch.get_rng_state(), "step": step}, draft)
        draft.replace(checkpoint)  # a kill in the middle of a save leaves the old one whole
