"""Prints what a hand-over says to DeepSpeed's objects. Arguments: a folder and the stage."""

import sys
from pathlib import Path

import torch
from trainers.with_libraries.deepspeed_on_cpu import deepspeed

from sameloss import load_portable, save_portable

folder, stage = Path(sys.argv[1]), int(sys.argv[2])
torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=0, world_size=1)
model = torch.nn.Linear(2, 2)
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
optimizer = torch.optim.Adam(model.parameters())
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

save_portable(folder / "a", engine.module)
load_portable(folder / "a", torch.nn.Linear(2, 2))
for given in (None, engine.optimizer):
    try:
        load_portable(folder / "a", engine.module, given)
    except ValueError as error:
        print(error)
