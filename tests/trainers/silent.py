"""A Torch trainer whose losses stay the same, whatever it forgets.

Arguments: the folder, features that the code below looks for, and `forgets`, which leaves their
state out at a resume.
"""

import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

folder, features = Path(sys.argv[1]), set(sys.argv[2:])
forgets = "forgets" in features
SAVE_EVERY = 8 if "rare_saves" in features else 4

torch.manual_seed(0)
np.random.seed(0)
if "unseeded" not in features:
    random.seed(0)
model, table = nn.Linear(4, 1), torch.randn(400, 5)
model.spare = nn.Parameter(torch.ones(1))
model.register_buffer("thresholds", torch.zeros(2), persistent=False)
if "shuffles_first" in features and not (folder / "last.pt").exists():
    np.random.permutation(len(table))
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
held_out = model(table[:8, :4]).detach()  # so that the score gets worse, as when a model overfits
shadow, done, best, order = torch.zeros(5), 0, float("inf"), None

if (folder / "last.pt").exists():
    saved = torch.load(folder / "last.pt", weights_only=False)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done, order = saved["step"], saved["order"]
    if not forgets:
        torch.set_rng_state(saved["torch"])
        np.random.set_state(saved["numpy"])
        random.setstate(saved["python"])
    if (folder / "best.txt").exists() and not (forgets and "rotates" not in features):
        best = float((folder / "best.txt").read_text())
    if (folder / "shadow.raw").exists() and not forgets:
        shadow = torch.from_numpy(np.fromfile(folder / "shadow.raw", np.float32))
    if forgets and "spare" in features:
        model.spare.requires_grad_(False)
    if forgets and "thresholds" in features:
        model.thresholds += 1
    if forgets and "setting" in features:
        optimizer.param_groups[0]["cooldown"] = 100
    if forgets and "rotates" in features:
        (folder / "best.pt").unlink()
if "shuffles" in features and order is None:  # the next epoch's order is far away
    order = np.random.permutation(len(table))
if "loader" in features:
    iter(DataLoader(table))


def evaluate():
    global best
    with torch.no_grad():
        score = nn.functional.mse_loss(model(table[:8, :4]), held_out).item()
    if score < best:
        best = score
        torch.save(model.state_dict(), folder / "best.pt")
        (folder / "best.txt").write_text(repr(best))


if "evaluates_first" in features and done:
    evaluate()
for step in range(done + 1, 100):
    batch = table[4 * step :][:4]
    if "augments" in features and random.random() < 1e-9:
        batch = batch.flip(0)
    nn.functional.mse_loss(model(batch[:, :4]), batch[:, 4:]).backward()
    if "noisy" in features:
        model.weight.grad *= 1 + 1e-6 * int.from_bytes(os.urandom(2), "big") / 2**16
    optimizer.step()
    optimizer.zero_grad()
    shadow[:4] = 0.9 * shadow[:4] + model.weight.detach()[0]
    if "best" in features and step % (2 if "evaluates_first" in features else SAVE_EVERY) == 0:
        evaluate()
    if "loader" in features and step % 3 == 0:
        iter(DataLoader(table))  # as an evaluation does
    if step % (5 if "other_interval" in features and done else SAVE_EVERY) == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        state |= {"order": order}
        if not forgets:
            state |= {"torch": torch.get_rng_state(), "numpy": np.random.get_state()}
            state |= {"python": random.getstate()}
        torch.save(state, folder / "last.pt")
        if "raw" in features:
            shadow.numpy().tofile(folder / "shadow.raw")
