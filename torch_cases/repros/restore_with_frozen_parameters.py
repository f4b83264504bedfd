"""set_optimizer_state_dict drops the saved state of the parameters that are frozen just then.

Seen on Torch 2.13.0, on CPU. Run:
python restore_with_frozen_parameters.py
"""

import sys

import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dsd

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device)
saved = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(torch.ones(8, device=device)).square().sum().backward()
    saved.step()
    saved.zero_grad()

for frozen, what in ((False, "into a clean job"), (True, "while two parameters are frozen")):
    state = dsd.get_optimizer_state_dict(model, saved)
    optimizer = torch.optim.AdamW(model.parameters())
    model[0].requires_grad_(not frozen)
    dsd.set_optimizer_state_dict(model, optimizer, state)
    count = sum(int(each.get("step", 0)) == 3 for each in optimizer.state.values())
    assert count == 4, f"States restored {what}: {count}, expected 4."
