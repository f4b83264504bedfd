"""Torch's pipelines: 1F1B, or with `zero_bubble` two stages on each rank. `plain` has no stages."""

from collections import OrderedDict

import torch
from torch.distributed import pipelining
from trainers.resharding import job
from trainers.resharding.job import RANKS, WORDS
from trainers.resharding.model import adam, build, cross_entropy, loss_of

CUTS = {1: (0, 5), 2: (0, 2, 5), 4: (0, 1, 2, 3, 5)}


def own_stages(rank):
    """Each stage keeps the names that its layers have in the whole model."""
    whole, count = build(), RANKS * (2 if "zero_bubble" in WORDS else 1)
    cuts, cpu = CUTS[count], torch.device("cpu")
    return [
        pipelining.PipelineStage(whole[cuts[index] : cuts[index + 1]], index, count, cpu)
        for index in range(rank, count, RANKS)
    ]


with job.forked_ranks() as rank:
    if "plain" in WORDS:
        model = build()
    else:
        stages = own_stages(rank)
        layers = (each for stage in stages for each in stage.submod.named_children())
        model = torch.nn.Sequential(OrderedDict(layers))
        if "zero_bubble" in WORDS:
            schedule = pipelining.ScheduleInterleavedZeroBubble(stages, 2, loss_fn=cross_entropy)
        else:
            schedule = pipelining.Schedule1F1B(stages[0], 2, loss_fn=cross_entropy)
    optimizer = adam(model.parameters())
    checkpoint, is_last = job.Checkpoint(model, optimizer, has_stages=True), rank == RANKS - 1
    if job.saved_step():
        checkpoint.load()
        if is_last:
            job.lose_moments(optimizer, model.norm.weight)
    for step in job.steps(checkpoint.save):
        texts = job.texts(step, is_shared_out=False)
        if "plain" in WORDS:
            loss_of(model, texts).backward()
        else:
            inputs = [] if rank else [texts[:, :-1].contiguous()]
            schedule.step(*inputs, target=texts[:, 1:] if is_last else None)
        optimizer.step()
        optimizer.zero_grad()
