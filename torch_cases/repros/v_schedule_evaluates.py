"""eval of a V-shaped schedule raises: it still hands gradients between two stages of one rank.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 v_schedule_evaluates.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleZBVZeroBubble

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
rank = dist.get_rank()

for kind, numbers in ((ScheduleGPipe, [rank]), (ScheduleZBVZeroBubble, [rank, 3 - rank])):
    count = 2 * len(numbers)
    stages = [PipelineStage(torch.nn.Linear(4, 4).to(device), n, count, device) for n in numbers]
    if device.type == "cpu":  # older versions' greetings between stages fail over gloo
        for stage in stages:
            stage._get_init_p2p_neighbors_ops = list
    schedule = kind(stages if len(stages) > 1 else stages[0], 4, lambda y, _: y.sum())
    ones = torch.ones(8, 4, device=device)
    try:
        with torch.no_grad():
            schedule.eval(*[ones] if rank == 0 else [], target=ones)
    except AssertionError as error:  # no wrong value, but an error that leaves the peer waiting
        raise RuntimeError(f"{kind.__name__}.eval: {error}") from error
