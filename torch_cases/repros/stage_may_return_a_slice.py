"""Before Torch 2.12, a pipeline stage raises if its module returns a slice of a tensor.

Seen on Torch 2.8.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 stage_may_return_a_slice.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
rank = dist.get_rank()

for what, cut in (
    ("a copied slice", lambda _layer, _inputs, y: y[:, :3].contiguous()),
    ("a slice", lambda _layer, _inputs, y: y[:, :3]),
):
    layer = torch.nn.Linear(4, 4, bias=False, device=device)
    torch.nn.init.constant_(layer.weight, 0.25)
    if rank == 1:
        layer.register_forward_hook(cut)
    stage = PipelineStage(layer, rank, 2, device)
    if device.type == "cpu":  # older versions' greetings between stages fail over gloo
        stage._get_init_p2p_neighbors_ops = list
    schedule = ScheduleGPipe(stage, 4, lambda y, _: y.sum())
    ones, losses = torch.ones(8, 4, device=device), []
    schedule.step(*[ones] if rank == 0 else [], target=ones, losses=losses)
    got, right = [loss.item() for loss in losses], [6.0] * 4 if rank == 1 else []
    assert got == right, f"Losses of {what}: {got}, expected {right}."
