"""A loop under Accelerate that resumes exactly, in the middle of an epoch too.

sameloss check -- python examples/trainers/accelerate_loop.py {dir}
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, SAVE_EVERY, ACCUMULATE = 20, 4, 2
folder = Path(sys.argv[1])

set_seed(0)
accelerator = Accelerator(
    gradient_accumulation_steps=ACCUMULATE,
    dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True),
)
samples = TensorDataset(torch.randn(48, 16), torch.randn(48, 1))
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 120)
loader = DataLoader(samples, batch_size=4, shuffle=True)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

step = max((int(path.name.removeprefix("step-")) for path in folder.glob("step-*")), default=0)
if step:
    accelerator.load_state(folder / f"step-{step}")
first_epoch, skipped = divmod(step * ACCUMULATE, len(loader))

for epoch in range(first_epoch, EPOCHS):
    loader.set_epoch(epoch)
    batches = accelerator.skip_first_batches(loader, skipped) if skipped else loader
    skipped = 0
    for inputs, targets in batches:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        step += accelerator.sync_gradients
        if accelerator.sync_gradients and step % SAVE_EVERY == 0:
            accelerator.save_state(folder / "draft")
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                (folder / "draft").rename(folder / f"step-{step}")
