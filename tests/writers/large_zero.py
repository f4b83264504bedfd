"""Has DeepSpeed save ZeRO stage 3 at a given size, on two ranks, for benchmarks.

    PYTHONPATH=tests PYTHON_WITH_DEEPSPEED tests/writers/large_zero.py FOLDER GIGABYTES

A third of it is weights, in matrices of 64 MiB, and the rest is Adam's moments. No step is taken.
The moments are views of one buffer of random values, so that it needs less memory than it writes.
"""

import sys

import numpy as np
import torch
from in_torch import on_two_ranks
from loaded import OUT
from torch import nn
from trainers.with_libraries.deepspeed_on_cpu import deepspeed

WIDTH = 4096
LAYERS = max(1, round(float(sys.argv[2]) * 1e9 / (12 * WIDTH**2)))
SUB_GROUP = 4 * WIDTH**2  # values on each rank
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3, "sub_group_size": SUB_GROUP, "reduce_bucket_size": 1000},
}


def save(rank):
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    optimizer = torch.optim.AdamW(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]
    flats = engine.optimizer.fp32_partitioned_groups_flat
    longest = max(each.numel() for each in flats)
    values = np.random.default_rng(rank).random(longest + 2 * len(flats), np.float32)
    for number, flat in enumerate(flats):
        first, second = (torch.from_numpy(values[2 * number + n :][: len(flat)]) for n in (0, 1))
        optimizer.state[flat] = {"step": torch.tensor(1.0), "exp_avg": first, "exp_avg_sq": second}
    engine.save_checkpoint(OUT, "global_step1")


on_two_ranks(save)
