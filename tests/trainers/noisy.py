"""A Torch trainer that does not repeat itself, and saves as real ones do.

Arguments: the folder, and any of the words that the code below looks for. `atomics` rounds some
gradients another way in each run, as a GPU's sums do, and `tuned` does so in the forward pass too.
"""

import copy
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn
from torch.optim import lr_scheduler

folder, words = Path(sys.argv[1]), set(sys.argv[2:])
last = folder / "last.pt"
EVERY = 90 if "seldom" in words else 2 if "short" in words else 4
STEPS = 4 if "short" in words else 200


def entropy(like):
    return torch.frombuffer(bytearray(os.urandom(like.numel())), dtype=torch.uint8).view_as(like)


def jittered(values):
    return values * (1 + torch.finfo(values.dtype).eps * (entropy(values) < 10).to(values.dtype))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(40, 24), nn.LayerNorm(24)
        self.up, self.drop, self.tags = nn.Linear(24, 48), nn.Dropout(0.1), nn.Linear(48, 40)

    def forward(self, tokens):
        hidden = self.up(self.norm(self.words(tokens)))
        hidden = jittered(hidden) if "tuned" in words else hidden
        if words & {"atomics", "tuned"}:
            hidden.register_hook(jittered)
        if "entropy" in words:
            hidden = hidden * (entropy(hidden) < 128)
        return self.tags(self.drop(hidden.tanh()))


class WarmUp(lr_scheduler.LRScheduler):
    """It hands over to another scheduler, which its `state_dict` holds as an object."""

    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * min(1, (1 + self.last_epoch) / 30) for rate in self.base_lrs]

    def step(self):
        return super().step() if self.last_epoch < 30 else self.after.step()


def save(state):
    torch.save(state, folder / "draft")
    (folder / "draft").replace(last)


def save_a_step_later(state, due):
    due.wait()
    save(state)


torch.seed() if "unseeded" in words else torch.manual_seed(0)
model = Tagger()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
scheduler = WarmUp(optimizer, scheduler) if "nested" in words else scheduler
shadow, done, boost, warned, writer = model.tags.weight.detach().clone(), 0, 1.0, [], None
signal.signal(signal.SIGTERM, lambda *_: warned.append(True))
if last.exists() and ("flag" not in words or "resume" in words):
    state = torch.load(last, weights_only=False)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["step"]
    if "schedule" not in words:
        scheduler.load_state_dict(state["scheduler"])
    if "rng" not in words:
        torch.set_rng_state(state["rng"])
    if "moments" in words:
        optimizer.state[model.norm.bias]["exp_avg"].zero_()
    shadow = shadow if "shadow" in words else state["shadow"]
    boost = boost if "boost" in words else state["boost"]

for step in range(done + 1, STEPS + 1):
    draw = None if "sampled" in words else torch.Generator().manual_seed(step)
    tokens = torch.randint(40, (6, 10), generator=draw)
    with torch.autocast("cpu", torch.bfloat16, enabled="float32" not in words):
        scores = model(tokens).float()
    nn.functional.cross_entropy(scores.flatten(0, 1), (3 * tokens + 1).flatten() % 40).backward()
    boost *= 1.1
    model.tags.weight.grad *= min(boost, 4)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    shadow.lerp_(model.tags.weight.detach(), 0.1)
    if writer:
        due.set()  # noqa: F821 (the step before has made it)
        writer = writer.join()
    if (step % EVERY == 0 and "never" not in words) or warned:
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        state = {name: part.state_dict() for name, part in parts.items()}
        state |= {"step": step, "rng": torch.get_rng_state(), "shadow": shadow, "boost": boost}
        if words & {"live", "staged"}:
            state, due = copy.deepcopy(state) if "staged" in words else state, threading.Event()
            (writer := threading.Thread(target=save_a_step_later, args=(state, due))).start()
        else:
            save(state)
    if warned:
        sys.exit(143)
    time.sleep(0.05 if "never" in words else 0)
