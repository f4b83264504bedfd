"""paddleformers' Trainer, with 14 steps in an epoch. Argument: the folder."""

import sys

import numpy as np
import paddle
from paddle import nn
from paddleformers.trainer import Trainer, TrainingArguments, get_last_checkpoint, set_seed

paddle.device.synchronize = lambda *_: None  # it raises on a CPU
ROWS = np.random.default_rng(0).standard_normal((112, 7), np.float32)


class Regression(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 10), nn.Dropout(0.1), nn.Linear(10, 1))

    def forward(self, row):
        return (nn.functional.mse_loss(self.layers(row[:, :6]), row[:, 6:]),)


class Rows(paddle.io.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return {"row": ROWS[index]}


set_seed(0)
arguments = TrainingArguments(
    output_dir=sys.argv[1],
    device="cpu",
    report_to=["none"],
    max_steps=40,
    save_steps=4,
    learning_rate=0.01,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    amp_master_grad=False,
    save_checkpoint_format="sharding_io",
    load_checkpoint_format="sharding_io",
    save_to_hf=False,
    convert_from_hf=False,
)
trainer = Trainer(model=Regression(), args=arguments, train_dataset=Rows())
trainer.train(resume_from_checkpoint=get_last_checkpoint(sys.argv[1]))
