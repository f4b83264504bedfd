"""FSDP1, with `original` for `use_orig_params`. Or, with `hook`, DDP whose hook has state.

The hook sends gradients in bfloat16, and keeps what that drops. With `residual`, that is lost.
"""

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from trainers.resharding import job
from trainers.resharding.job import WORDS
from trainers.resharding.model import Block, adam, build, loss_of


def compress(state, bucket):
    for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
        residual = state["residual"][parameter].add_(gradient / job.RANKS)
        residual.sub_(gradient.copy_(residual.bfloat16()))
    work = dist.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda future: future.value()[0])


def wrap(plain, residuals):
    if "hook" in WORDS:
        residuals |= {parameter: torch.zeros_like(parameter) for parameter in plain.parameters()}
        wrapped = torch.nn.parallel.DistributedDataParallel(plain)
        wrapped.register_comm_hook({"residual": residuals}, compress)
        return wrapped
    return fsdp.FullyShardedDataParallel(
        plain,
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({Block}),
        device_id=torch.device("cpu"),
        use_orig_params="original" in WORDS,
    )


with job.forked_ranks() as rank:
    residuals = {}
    model = wrap(build(), residuals)
    optimizer = adam(model.parameters())
    checkpoint = job.Checkpoint(model, optimizer)
    own = {f"residual {index} of {rank}": each for index, each in enumerate(residuals.values())}
    if job.saved_step():
        checkpoint.load(**{} if "residual" in WORDS else own)
        norm = model.module.norm.weight if "hook" in WORDS or "original" in WORDS else None
        if norm is not None and norm.numel():  # under FSDP1, some ranks have none of it
            job.lose_moments(optimizer, norm)
    for step in job.steps(lambda folder: checkpoint.save(folder, **own)):
        loss_of(model, job.texts(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
