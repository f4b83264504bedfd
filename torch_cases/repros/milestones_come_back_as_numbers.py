"""After dcp.save and dcp.load, a MultiStepLR has each milestone twice: as a number and as text.

Seen on Torch 2.13.0, on CPU. Run:
python milestones_come_back_as_numbers.py
"""

import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch.optim.lr_scheduler import MultiStepLR

saved = MultiStepLR(torch.optim.AdamW(torch.nn.Linear(8, 8).parameters()), [3])
loaded = MultiStepLR(torch.optim.AdamW(torch.nn.Linear(8, 8).parameters()), [3])
with tempfile.TemporaryDirectory() as folder:
    dcp.save({"scheduler": saved}, checkpoint_id=folder)
    dcp.load({"scheduler": loaded}, checkpoint_id=folder)
milestones = list(loaded.milestones)
assert milestones == [3], f"Milestones after a load: {milestones}, expected [3]."
