"""A Torch trainer with much state beside its weights. It resumes exactly, but for its quirks.

Arguments: the folder, and any of the quirks that the code below looks for.
"""

import copy
import os
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

folder, quirks = Path(sys.argv[1]), set(sys.argv[2:])
if "in_logs" in quirks:
    (folder := folder / "logs").mkdir(exist_ok=True)
STEPS, EPOCH, MICRO, SAVE_EVERY = 30, 14, 2, 4


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.dropout, self.last = nn.Linear(5, 8), nn.Dropout(0.1), nn.Linear(8, 1)
        self.register_buffer("load", torch.zeros(8), persistent=False)
        self.register_buffer("positions", torch.zeros(0), persistent=False)

    def forward(self, x):
        if "cache" in quirks and len(self.positions) < (length := 20 - micro // MICRO):
            self.positions = torch.arange(length)
        hidden = self.first(x).tanh()
        self.load = self.load + hidden.detach().mean(0)  # for a log: it changes no loss
        return self.last(self.dropout(hidden))


class Augmentation:
    def __init__(self):
        self.noise = np.random.default_rng(1)

    def __call__(self, x):
        return x + torch.tensor(self.noise.normal(0, 0.1, x.shape), dtype=x.dtype)


def rows():
    global order
    for number in range(micro, STEPS * MICRO):
        if number % (EPOCH * MICRO) == 0:
            order = torch.randperm(len(table), generator=shuffle).tolist()
            iter(DataLoader(order, generator=torch.Generator()))
        yield table[order[number % (EPOCH * MICRO) * 4 :][:4]]


def save():
    step, number = divmod(micro, MICRO)
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "average": average.state_dict(),
        "shadow": shadow,
        "gradients": [parameter.grad for parameter in model.parameters()] * number,
        "torch": torch.get_rng_state(),
        "noise": augment.noise.bit_generator.state,
        "python": random.getstate(),
        "place": (micro, order, shuffle.get_state(), best),
        "epochs": epochs,
        "folder": str(folder),
        "time": torch.tensor(os.getpid()),
    }
    if "unsaved_load" not in quirks:
        state |= {"load": model.load}
    if "unsaved_damping" not in quirks:
        state |= {"damping": damping}
    if "in_place" in quirks:
        return torch.save(state, folder / "step-0")
    if "two_renames" in quirks:  # each file is whole, and the pair may not be
        (folder / "config.new").write_text("{}")
        torch.save(state.pop("model"), folder / "weights.new")
        torch.save(state, folder / "draft")
        for name in ("config", "weights"):
            (folder / f"{name}.new").rename(folder / name)
        return (folder / "draft").rename(folder / "step-0")
    if "background" in quirks:
        arguments = copy.deepcopy(state), folder / f"step-{step}"
        return threading.Timer(0.3, torch.save, arguments).start()
    torch.save(state, folder / "draft")
    for old in folder.glob("step-*") if "deletes_first" in quirks else ():
        old.unlink()
    return (folder / "draft").rename(folder / f"step-{step}")


def load(path):
    global micro, order, shadow, damping, best, epochs
    state = torch.load(path)
    micro, order, shuffling, best = state["place"]
    best, epochs = 0.0 if "best" in quirks else best, state["epochs"] + ("epochs" in quirks)
    damping = state.get("damping", damping)
    for slots in state["optimizer"]["state"].values() if "half_moments" in quirks else ():
        slots["exp_avg"] = slots["exp_avg"].half()
    model.load_state_dict(state.get("model") or torch.load(folder / "weights"))
    model.load = state.get("load", model.load)
    optimizer.load_state_dict(state["optimizer"])
    if "average" not in quirks:
        average.load_state_dict(state["average"])
    shadow = {"last": model.last.weight.detach().clone()} if "shadow" in quirks else state["shadow"]
    if "gradients" not in quirks:
        for parameter, gradient in zip(model.parameters(), state["gradients"], strict=False):
            parameter.grad = gradient
    if "noise" not in quirks:
        augment.noise.bit_generator.state = state["noise"]
    if "shuffle" not in quirks:
        shuffle.set_state(shuffling)
    if "python" not in quirks:
        random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    model.train("eval" not in quirks)
    model.first.bias.requires_grad_("frozen" not in quirks)


torch.manual_seed(0)
random.seed(0)
table, model, augment = torch.randn(EPOCH * MICRO * 4, 6), Router(), Augmentation()
optimizer = torch.optim.AdamW(model.parameters(), 1e-5 if "slow" in quirks else 0.01)
average, shadow = copy.deepcopy(model), {"last": model.last.weight.detach().clone()}
shuffle, micro, order, damping, best = torch.Generator().manual_seed(2), 0, [], 1.0, 0.0
warned, resumed, epochs = [], False, 1
if "on_term" in quirks:
    signal.signal(signal.SIGTERM, lambda *_: warned.append(True))
if (saved := list(folder.glob("step-*"))) and ("flag" not in quirks or "resume" in quirks):
    load(max(saved, key=str if "text_order" in quirks else lambda path: int(path.name[5:])))
    resumed = True

for batch in rows():
    x, y = augment(batch[:, :5]), batch[:, 5:]
    with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in quirks):
        loss = nn.functional.mse_loss(model(x), y)
    if resumed and "other_sums" in quirks:  # the same gradient, but for its rounding
        loss.register_hook(lambda gradient: gradient * (1 + 2**-23))
    loss.backward()
    micro += 1  # noqa: SIM113 (a resume sets it)
    step, number = divmod(micro, MICRO)
    if not number:
        damping *= 0.9
        for parameter in model.parameters() if "damped" in quirks else ():
            parameter.grad *= damping
        optimizer.step()
        for parameter in model.parameters() if "shrunk" in quirks else ():
            parameter.data *= 1 - damping / 100
        optimizer.zero_grad()
        with torch.no_grad():
            for kept, parameter in zip(average.parameters(), model.parameters(), strict=True):
                kept.lerp_(parameter, 0.1)
            shadow["last"].lerp_(model.last.weight, 0.1)
        best += 1
        if "progress" in quirks:
            (folder / "progress.json").write_text(str(step))
        random.random()
        if "probe" in quirks:
            from sameloss import probe

            extra = {"kept": shadow} if "extra" in quirks else None
            probe.step(step, loss, model=model, optimizer=optimizer, batch=batch, extra=extra)
        if "prints" in quirks:
            with open(os.environ["LOSSES"], "a") as file:
                print(step, loss.item().hex(), file=file)
    is_due = step and step % SAVE_EVERY == 0 and "on_term" not in quirks
    if (is_due and number == ("mid_window" in quirks)) or (warned and not number):
        save()
        if warned:
            sys.exit(143)
