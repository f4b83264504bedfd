"""A trainer for either framework that resumes exactly, but for one mistake.

Arguments: the framework, the mistake, the folder, and `probe` or `hooks`.
"""

import importlib
import random
import sys
from pathlib import Path

import numpy as np

STEPS, SAVE_EVERY, SAMPLES, BATCH = 50, 4, 48, 8
framework, mistake, checkpoint = sys.argv[1], sys.argv[2], Path(sys.argv[3]) / "checkpoint"


class Torch:
    def __init__(self):
        nn = lib.nn
        lib.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1)
        )
        self.optimizer = lib.optim.AdamW(self.model.parameters(), 0.01)
        self.scheduler = lib.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 20)
        self.scaler = lib.amp.GradScaler("cpu", growth_interval=3)
        self.tensor, self.get_rng, self.set_rng = lib.tensor, lib.get_rng_state, lib.set_rng_state

    def update(self, loss):
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def load(self, name, state):
        getattr(self, name).load_state_dict(state)

    def slots(self, state):
        return [(slots, name) for slots in state["state"].values() for name in slots]


class Paddle:
    def __init__(self):
        nn = lib.nn
        lib.seed(0)
        self.model = nn.Sequential(
            nn.Linear(6, 8), nn.BatchNorm1D(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1)
        )
        self.scheduler = lib.optimizer.lr.ExponentialDecay(0.01, 0.9)
        self.optimizer = lib.optimizer.AdamW(self.scheduler, parameters=self.model.parameters())
        self.scaler = None  # Paddle turns its scaler off on a CPU
        self.tensor, self.get_rng, self.set_rng = (
            lib.to_tensor,
            lib.get_rng_state,
            lib.set_rng_state,
        )

    def update(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()

    def load(self, name, state):
        if name == "optimizer":  # the schedule comes back by itself here, or not at all
            state["LR_Scheduler"] = self.scheduler.state_dict()
        getattr(self, name).set_state_dict(state)

    def slots(self, state):
        return [(state, name) for name in state]


def spoil(saved):
    """The mistakes that change what is loaded."""
    weights, fresh = saved["model"], trainer.model.state_dict()
    for name, value in weights.items():
        if mistake == "weights_in_half_precision" and "weight" in name:
            weights[name] = trainer.tensor(value.numpy().astype("float16").astype("float32"))
        if mistake == "head_left_out" and name.startswith("4."):
            weights[name] = fresh[name]
        if mistake == "norm_statistics_left_out" and "mean" in name:
            weights[name] = fresh[name]
    for slots, name in trainer.slots(saved["optimizer"]):
        if mistake == "first_moment_zeroed" and (name == "exp_avg" or "moment1" in name):
            slots[name] = slots[name] * 0
        if mistake == "adam_count_reset" and (name == "step" or "pow_acc" in name):
            slots[name] = slots[name] * 0 + (0 if name == "step" else 0.9)
    if mistake == "data_starts_over":
        saved["cursor"] = saved["epoch"] = 0
    if mistake == "data_one_batch_behind":
        saved["cursor"] -= BATCH
    if mistake == "next_epoch_shuffled_otherwise":
        saved["shuffle_seed"] += 1
    saved["step"] += {"step_repeated": -1, "steps_skipped": 3}.get(mistake, 0)


def resume():
    saved = lib.load(str(checkpoint))
    spoil(saved)
    again = mistake == "optimizer_lost_the_second_time" and saved["step"] > SAVE_EVERY
    for name in parts:
        lost = mistake == f"no_{name}" or (mistake == "weights_only" and name != "model")
        if not (lost or (again and name == "optimizer")):
            trainer.load(name, saved[name])
    if mistake == "scheduler_stepped_again":
        trainer.scheduler.step()
    if mistake != "no_framework_rng":
        trainer.set_rng(saved["rng"])
    if mistake == "rng_drawn_from_after_loading":
        lib.rand([1])
    if mistake != "no_numpy_rng":
        np.random.set_state(("MT19937", *saved["numpy"]))
    if mistake not in ("no_python_rng", "none_but_a_generator_for_logging"):
        random.setstate((3, tuple(saved["python"]), None))
    return {name: saved[name] for name in place}


def save():
    state = {name: getattr(trainer, name).state_dict() for name in parts}
    _, key, *rest = np.random.get_state()
    state |= {"numpy": [key.tolist(), *rest], "python": list(random.getstate()[1])}
    lib.save(state | place | {"rng": trainer.get_rng()}, str(checkpoint))


lib = importlib.import_module(framework)
random.seed(0)
np.random.seed(0)
trainer = {"torch": Torch, "paddle": Paddle}[framework]()
parts = [name for name in ("model", "optimizer", "scheduler", "scaler") if getattr(trainer, name)]
table = np.random.default_rng(0).standard_normal((SAMPLES, 7), np.float32)
place = {"step": 0, "epoch": 0, "cursor": 0, "shuffle_seed": 0}
if checkpoint.exists():
    place = resume()

while place["step"] < STEPS:
    if place["cursor"] == SAMPLES:
        place |= {"epoch": place["epoch"] + 1, "cursor": 0}
    order = np.random.default_rng(place["epoch"] * (1 + place["shuffle_seed"])).permutation(SAMPLES)
    rows = table[order[place["cursor"] :][:BATCH]]
    place |= {"step": place["step"] + 1, "cursor": place["cursor"] + BATCH}
    batch = {"x": trainer.tensor(rows[:, :6]), "y": trainer.tensor(rows[:, 6:])}

    gain, shift = 1 + random.random() / 10, np.random.rand() / 10
    if mistake == "none_but_a_generator_for_logging":
        gain = 1.0
    loss = ((trainer.model(batch["x"]) - batch["y"] * gain - shift) ** 2).mean()
    trainer.update(loss)
    trainer.scheduler.step()
    given = {name: getattr(trainer, name) for name in parts}
    if sys.argv[4] == "probe":
        from sameloss import probe

        probe.step(place["step"], loss=loss, batch=batch, **given)
    if place["step"] % SAVE_EVERY == 0:
        save()
