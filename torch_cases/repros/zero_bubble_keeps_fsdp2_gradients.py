"""A zero-bubble schedule loses gradients of FSDP2 units that reshard after their forward pass.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 zero_bubble_keeps_fsdp2_gradients.py
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
rank, mesh = dist.get_rank(), init_device_mesh(device.type, (2, 1), mesh_dim_names=("pp", "dp"))

for reshard in (False, True):
    layers, stages = [nn.Linear(1, 1, bias=False, device=device) for _ in range(2)], []
    for number, layer in zip((rank, rank + 2), layers, strict=True):
        nn.init.ones_(layer.weight)
        fully_shard(layer, mesh=mesh["dp"], reshard_after_forward=reshard)
        module = fully_shard(nn.Sequential(layer), mesh=mesh["dp"])
        stages.append(PipelineStage(module, number, 4, device))
        if device.type == "cpu":  # older versions' greetings between stages fail over gloo
            stages[-1]._get_init_p2p_neighbors_ops = list
    schedule = ScheduleInterleavedZeroBubble(stages, 4, lambda y, _: y.sum())
    ones = torch.ones(4, 1, device=device)
    schedule.step(*[ones] if rank == 0 else [], target=ones)
    gradients = [layer.weight.grad for layer in layers]
    got, right = [None, None], [[1, 1], [1, 1]]
    dist.all_gather_object(got, [None if g is None else g.to_local().item() for g in gradients])
    what = f"Gradients by rank with reshard_after_forward={reshard}"
    assert got == right, f"{what}: {got}, expected {right}."
