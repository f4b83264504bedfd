"""Parallelism with no library, on plain tensors. Rank 0 saves whole tensors.

`split` cuts each block's matrices. `summed` divides the loss by all ranks' tokens and adds up the
gradients. `masters` keeps the model in bfloat16, and steps on float32 copies.
"""

import torch
import torch.distributed as dist
from trainers.resharding import job
from trainers.resharding.job import RANKS, WORDS
from trainers.resharding.model import adam, build, loss_of

MOMENTS = "exp_avg", "exp_avg_sq"


def total(tensor):
    dist.all_reduce(tensor := tensor.detach().clone())
    return tensor


def axis_of(name):
    return {"up": 0, "down": 1}.get(name.split(".")[-2]) if "split" in WORDS else None


def own(name, whole):
    axis = axis_of(name)
    return whole if axis is None else whole.chunk(RANKS, axis)[dist.get_rank()].clone()


def gathered(name, shard):
    if (axis := axis_of(name)) is None:
        return shard.detach()
    dist.all_gather(shards := [torch.empty_like(shard) for _ in range(RANKS)], shard.detach())
    return torch.cat(shards, axis)


def split(model):
    def sum_gradient(_, inputs):
        inputs[0].register_hook(total)

    for name, parameter in model.named_parameters():
        parameter.data = own(name, parameter.data)
    for block in (model.first, model.second):
        block.up.register_forward_pre_hook(sum_gradient)
        block.down.register_forward_hook(lambda _, __, y: total(y) + (y - y.detach()))


def save(folder):
    state = {
        name: [gathered(name, x) for x in (each, *(optimizer.state[each][m] for m in MOMENTS))]
        for name, each in stepped.items()
    }
    if dist.get_rank() == 0:
        torch.save(state, folder / "state.pt")


def load(step):
    for name, wholes in torch.load(job.folder_of(step) / "state.pt").items():
        values, *moments = (own(name, whole) for whole in wholes)
        stepped[name].detach().copy_(values)
        state = dict(zip(MOMENTS, moments, strict=True), step=torch.tensor(float(step)))
        optimizer.state[stepped[name]] = state
    job.lose_moments(optimizer, stepped["norm.weight"])


def copy_to_the_model():
    for name, parameter in model.named_parameters() if "masters" in WORDS else ():
        parameter.detach().copy_(stepped[name])


with job.forked_ranks():
    model = build()
    if "split" in WORDS:
        split(model)
    stepped = dict(model.named_parameters())
    if "masters" in WORDS:
        stepped = {name: each.detach().clone() for name, each in stepped.items()}
        model.bfloat16()
    optimizer = adam(stepped.values())
    if job.saved_step():
        load(job.saved_step())
        copy_to_the_model()
    for step in job.steps(save):
        texts = job.texts(step, "split" not in WORDS)
        if "summed" in WORDS:
            (loss_of(model, texts, "sum") / (RANKS * texts[:, 1:].numel())).backward()
        else:
            loss_of(model, texts).backward()
        for name, parameter in () if "split" in WORDS else model.named_parameters():
            stepped[name].grad = total(parameter.grad.float()) / (1 if "summed" in WORDS else RANKS)
        optimizer.step()
        model.zero_grad()
        copy_to_the_model()
