"""A Torch trainer with a loss scaler, on the second test device while the first is the current one.

Before it trains, it calls its model in a capture, as `make_graphed_callables` does.

Arguments: the folder, and what it fails to load: `rng`, `scaler` or `optimizer`.
"""

import sys
from pathlib import Path

import torch
from torch import nn

path, lost = Path(sys.argv[1], "state.pt"), sys.argv[2:]
device, module = torch.device("testdevice:1"), torch.testdevice

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scaler = torch.amp.GradScaler(device.type, init_scale=256, growth_interval=3)
sample = torch.zeros(16, 8, device=device)
torch.autograd.grad(model(sample).sum(), model.parameters())
with module.capture():
    torch.autograd.grad(model(sample).sum(), model.parameters())
parts, done = {"model": model, "optimizer": optimizer, "scaler": scaler}, 0
if path.exists():
    saved = torch.load(path, map_location="cpu")
    done = saved["step"]
    for name in parts.keys() - lost:
        parts[name].load_state_dict(saved[name])
    if "rng" not in lost:
        module.set_rng_state(saved["rng"], device)

for step in range(done + 1, 30):
    rows = torch.randn(16, 9, generator=torch.Generator().manual_seed(step)).to(device)
    loss = (model(rows[:, :8]) - rows[:, 8:]).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step % 4 == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(
            state | {"step": step, "rng": module.get_rng_state(device)}, path.with_name("new")
        )
        path.with_name("new").replace(path)
