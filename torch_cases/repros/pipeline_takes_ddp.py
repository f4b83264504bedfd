"""From Torch 2.12, a PipelineStage round a DDP module fails an assertion in DDP's reducer.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 pipeline_takes_ddp.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")

alone, _ = dist.new_subgroups(1)  # each of the two replicas is a pipeline of one stage
layer = torch.nn.Linear(1, 1, bias=False, device=device)
stage = PipelineStage(DistributedDataParallel(layer), 0, 1, device, group=alone)
schedule = ScheduleGPipe(stage, 2, lambda y, _: y.sum())
x = torch.full((2, 1), 1.0 + 2 * dist.get_rank(), device=device)
for _ in range(2):
    layer.zero_grad()
    try:
        schedule.step(x, target=x)
    except RuntimeError as error:  # the stage's own message says only that its module raised
        raise error.__cause__ or error from None
    mean = layer.weight.grad.item()
    assert mean == 2, f"Mean of the gradients 1 and 3: {mean}, expected 2.0."
