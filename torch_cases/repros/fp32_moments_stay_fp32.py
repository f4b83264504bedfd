"""Optimizer.load_state_dict casts fp32 moments to the type of bf16 parameters, and so loses bits.

Seen on Torch 2.13.0, on CPU. Run:
python fp32_moments_stay_fp32.py
"""

import sys

import torch

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
model = torch.nn.Linear(8, 8, device=device)
saved = torch.optim.AdamW(model.parameters())
model(torch.ones(8, device=device)).square().sum().backward()
saved.step()

model = torch.nn.Linear(8, 8, device=device).bfloat16()
optimizer = torch.optim.AdamW(model.parameters())
optimizer.load_state_dict(saved.state_dict())
dtype = optimizer.state[model.weight]["exp_avg"].dtype
what = "Type of a loaded fp32 moment beside a bf16 parameter"
assert dtype == torch.float32, f"{what}: {dtype}, expected torch.float32."
