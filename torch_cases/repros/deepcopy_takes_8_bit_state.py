"""copy.deepcopy raises on the state of torchao's AdamW8bit. It copies that of Torch's AdamW.

Seen on torchao 0.18.0 with Torch 2.13.0, on CPU. Run:
python deepcopy_takes_8_bit_state.py
"""

import copy
import os

import torch
from torchao.optim import AdamW8bit

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # so the step needs no compiler
for build in (torch.optim.AdamW, AdamW8bit):
    weight = torch.nn.Parameter(torch.ones(4096))  # a smaller one keeps fp32 state
    optimizer = build([weight])
    weight.sum().backward()
    optimizer.step()
    copy.deepcopy(optimizer.state_dict())
