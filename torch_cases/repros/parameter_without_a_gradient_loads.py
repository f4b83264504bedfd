"""DCP cannot restore a fresh optimizer if some parameter had had no gradient before the save.

An expert that is a module of its own, and has had no token yet, has such parameters.

Seen on Torch 2.13.0, on CPU. Run:
python parameter_without_a_gradient_loads.py
"""

import sys
import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dsd

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device)
saved, fresh = torch.optim.AdamW(model.parameters()), torch.optim.AdamW(model.parameters())
model(torch.ones(8, device=device)).square().sum().backward()
model[1].bias.grad = None
saved.step()
saved.zero_grad()

with tempfile.TemporaryDirectory() as folder:
    dcp.save(dsd.get_optimizer_state_dict(model, saved), checkpoint_id=folder)
    state = dsd.get_optimizer_state_dict(model, fresh)
    dcp.load(state, checkpoint_id=folder)
dsd.set_optimizer_state_dict(model, fresh, state)
count = sum(int(each.get("step", 0)) == 1 for each in fresh.state.values())
assert count >= 3, "States restored for the three parameters that had one: False, expected True."
