"""While gradients are set, DCP restores nothing of a fresh optimizer. It should do so, or raise.

Seen on Torch 2.13.0, on CPU. Run:
python restore_with_gradients_left.py
"""

import sys
import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dsd

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device)


def states_restored(folder):
    optimizer = torch.optim.AdamW(model.parameters())
    state = dsd.get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    dsd.set_optimizer_state_dict(model, optimizer, state)
    return sum(int(each.get("step", 0)) == 3 for each in optimizer.state.values())


saved = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(torch.ones(8, device=device)).square().sum().backward()
    saved.step()
    saved.zero_grad()
with tempfile.TemporaryDirectory() as folder:
    dcp.save(dsd.get_optimizer_state_dict(model, saved), checkpoint_id=folder)
    count = states_restored(folder)
    assert count == 4, f"States restored into a clean job: {count}, expected 4."
    model(torch.ones(8, device=device)).square().sum().backward()
    try:
        count = states_restored(folder)
    except (Exception, dcp.CheckpointException) as refusal:
        print("Refused, which is right too:", refusal)
assert count == 4, f"States restored while gradients are left, with no error: {count}, expected 4."
