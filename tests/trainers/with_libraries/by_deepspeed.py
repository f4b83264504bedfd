"""DeepSpeed's ZeRO, under torchrun. Arguments: the folder, the stage, and maybe a mistake."""

import sys
from pathlib import Path

import torch
from torch import nn
from trainers.with_libraries.deepspeed_on_cpu import deepspeed

folder, stage, mistakes = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]

torch.distributed.init_process_group("gloo")

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 1))
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": stage, "reduce_bucket_size": 100, "allgather_bucket_size": 100},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 30, "warmup_max_lr": 0.02}},
}
optimizer = torch.optim.Adam(model.parameters())
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
if (folder / "latest").exists():
    engine.load_checkpoint(folder, load_optimizer_states="optimizer" not in mistakes)

for number in range(2 * engine.global_steps, 60):
    seed = 100 * number + engine.global_rank
    rows = torch.randn(4, 7, generator=torch.Generator().manual_seed(seed))
    engine.backward(nn.functional.mse_loss(engine(rows[:, :6]), rows[:, 6:]))
    engine.step()
    if number % 8 == 7:
        engine.save_checkpoint(folder)
