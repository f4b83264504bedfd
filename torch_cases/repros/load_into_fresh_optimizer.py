"""dcp.load gives a fresh optimizer none of its saved state. It should load it, or raise.

Seen on Torch 2.13.0, on CPU. Run:
python load_into_fresh_optimizer.py
"""

import sys
import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")


def trained(steps):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.ones(8, device=device)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def states_loaded(optimizer, folder):
    dcp.load({"optimizer": optimizer}, checkpoint_id=folder)
    return sum(int(state.get("step", 0)) == 3 for state in optimizer.state.values())


with tempfile.TemporaryDirectory() as folder:
    dcp.save({"optimizer": trained(3)}, checkpoint_id=folder)
    count = states_loaded(trained(1), folder)
    assert count == 4, f"States loaded into an optimizer that has stepped: {count}, expected 4."
    try:
        count = states_loaded(trained(0), folder)
    except (Exception, dcp.CheckpointException) as refusal:
        print("Refused, which is right too:", refusal)
assert count == 4, f"States loaded into a fresh optimizer, with no error: {count}, expected 4."
