"""DeepSpeed's ZeRO stages 1 and 3 on two ranks."""

import importlib
import os

import torch
from in_torch import load, on_two_ranks
from loaded import OUT, loaded_files, note

os.environ["DS_ACCELERATOR"] = "cpu"
STAGES = (1, 3)


def train(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    deepspeed = importlib.import_module("deepspeed")
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # needs a compiler
    for stage in STAGES:
        layer = torch.nn.Linear(7, 3)
        config = {
            "train_batch_size": 4,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 100},
            "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}},
        }
        optimizer = torch.optim.Adam(layer.parameters())
        engine = deepspeed.initialize(model=layer, optimizer=optimizer, config=config)[0]
        for _ in range(3):
            engine.backward(engine(torch.randn(2, 7)).square().mean())
            engine.step()
        engine.save_checkpoint(OUT / f"zero-{stage}")


on_two_ranks(train)
for stage in STAGES:
    name = f"zero-{stage}/global_step3"
    facts = {"writer": "DeepSpeed", "last": "zero_pp_rank_1_mp_rank_00_optim_states.pt"}
    state = ["weights", "optimizer", "scheduler"]
    note(name, loaded_files(OUT / name, load, "*.pt"), step=3, state=state, **facts)
