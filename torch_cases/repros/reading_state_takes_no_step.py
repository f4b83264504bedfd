"""get_state_dict takes a step to make a fresh optimizer's state, and that step stays counted.

Seen on Torch 2.13.0, on CPU. Run:
python reading_state_takes_no_step.py
"""

import sys

import torch
from torch.distributed.checkpoint.state_dict import get_state_dict

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
model = torch.nn.Linear(8, 8, device=device)
optimizer = torch.optim.AdamW(model.parameters())
get_state_dict(model, optimizer)
for _ in range(3):
    model(torch.ones(8, device=device)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
counts = sorted({int(state["step"]) for state in optimizer.state.values()})
assert counts == [3], f"Step counts after get_state_dict and 3 steps: {counts}, expected [3]."
