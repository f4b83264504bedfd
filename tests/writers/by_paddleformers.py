"""paddleformers' Trainer, in two of its checkpoint formats and without the optimizer."""

import numpy as np
import paddle
import paddle.distributed as dist
from loaded import OUT, loaded_files, note
from paddleformers.trainer import Trainer, TrainingArguments

paddle.device.synchronize = lambda *_: None  # it raises on a CPU


class Regression(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.layer = paddle.nn.Linear(6, 2)

    def forward(self, features):
        return (self.layer(features).square().mean(),)


class Samples(paddle.io.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return {"features": np.full(6, index / 32, "float32")}


def load(path):
    if not path.is_dir():
        return paddle.load(str(path), return_numpy=path.suffix == ".pth")  # that has uint32
    index = paddle.load(str(path / "0.metadata")).state_dict_metadata
    state = {name: paddle.zeros(own[0].local_shape, own[0].dtype) for name, own in index.items()}
    if state:
        dist.load_state_dict(state, str(path))
    return state


for run, kind in (("io", "sharding_io"), ("flex", "flex_checkpoint"), ("weights", "sharding_io")):
    arguments = TrainingArguments(
        str(OUT / run),
        ignore_save_lr_and_optim=run == "weights",
        device="cpu",
        max_steps=4,
        save_steps=4,
        report_to=["none"],
        amp_master_grad=False,
        save_checkpoint_format=kind,
        load_checkpoint_format=kind,
        save_to_hf=False,
        convert_from_hf=False,
    )
    Trainer(Regression(), args=arguments, train_dataset=Samples()).train()
    name = f"{run}/checkpoint-4"
    parts = loaded_files(OUT / name, load, "*.pd*", "*.pth", "*_state", "master_weight")
    parts[""] = parts.pop("model_state/")
    if "optimizer/" in parts:
        parts["optimizer.pdopt/"] = parts.pop("optimizer/")
    facts = {"writer": "paddleformers' Trainer", "last": "scheduler.pdparams"}
    state = ["weights", "optimizer", "scheduler", "generators"]
    if run == "weights":
        facts["last"], state = None, ["weights", "generators"]
    note(name, parts, step=4, parameters=14, state=state, **facts)
