"""Holds what `convert` made of a checkpoint of Transformers' Trainer against its own load.

    python tests/writers/loading_converted.py CHECKPOINT FOLDER

FOLDER has `portable` and `weights`. It gains `live`, which has the weights from `save_portable`.
"""

import sys
from pathlib import Path

import torch
import transformers

import sameloss

checkpoint, folder = map(Path, sys.argv[1:])
load = transformers.AutoModelForCausalLM.from_pretrained
right = load(checkpoint)
arguments = transformers.TrainingArguments(folder / "unused", use_cpu=True, report_to=[])
trainer = transformers.Trainer(right, arguments)
trainer.create_optimizer()
trainer.optimizer.load_state_dict(torch.load(checkpoint / "optimizer.pt"))

model = transformers.AutoModelForCausalLM.from_config(right.config)
optimizer = torch.optim.AdamW(model.parameters())  # in one group, where the Trainer has two
sameloss.load_portable(folder / "portable", model, optimizer)
for each in (model, load(folder / "weights")):
    torch.testing.assert_close(each.state_dict(), right.state_dict(), rtol=0, atol=0)
for ours, theirs in zip(model.parameters(), right.parameters(), strict=True):
    assert optimizer.state[ours].keys() == {"step", "exp_avg", "exp_avg_sq"}
    torch.testing.assert_close(
        optimizer.state[ours], trainer.optimizer.state[theirs], rtol=0, atol=0
    )
sameloss.save_portable(folder / "live", right)
