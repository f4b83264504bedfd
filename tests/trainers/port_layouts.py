"""One Torch model in several layouts, with the same global batch: `port_layouts.py LAYOUT WORD...`.

It forks its ranks itself. The words are those that the code looks for.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn import functional
from trainers.forked import fork_torch_ranks

TOKENS, WIDTH, INNER, HEADS, CLIP = 20, 16, 24, 2, 0.1
# The numbers of data-parallel ranks, of tensor-parallel ranks and of stages.
GRIDS = {"one": (1, 1, 1), "tp": (1, 2, 1), "tp_dp": (2, 2, 1), "stages": (1, 1, 2)}
layout, *words = sys.argv[1:]
dp, tp, stages = GRIDS.get(layout, (2, 1, 1))
rank, world = 0, dp * tp * stages
if world > 1:
    rank = fork_torch_ranks(world)
    mesh = dist.init_device_mesh("cpu", (dp, tp * stages), mesh_dim_names=("dp", "tp"))


class Sum(torch.autograd.Function):
    """Sums over the tensor-parallel ranks, in the forward pass or else in the backward pass."""

    @staticmethod
    def forward(context, x, is_forward):
        context.is_forward = is_forward
        return summed(x, "tp") if is_forward else x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return gradient if context.is_forward else summed(gradient, "tp"), None


def summed(x, axis):
    x = x.contiguous().clone()
    if {"dp": dp, "tp": tp}[axis] > 1:
        dist.all_reduce(x, group=mesh.get_group(axis))
    return x


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads = HEADS
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, False) for _ in range(4))
        if "fused" in words:  # head by head, and with V first if it is `unusual`
            parts = [self._modules.pop(name).weight for name in self.order]
            self.qkv = nn.Linear(WIDTH, 3 * WIDTH, False, device="meta")
            by_head = torch.cat([each.view(HEADS, -1, WIDTH) for each in parts], 1)
            self.qkv.weight = nn.Parameter(by_head.flatten(0, 1))

    order = "vqk" if "unusual" in words else "qkv"

    def forward(self, x):
        if "fused" in words:
            parts = self.qkv(x).unflatten(-1, (HEADS, 3, -1)).unbind(-2)
            q, k, v = (parts[self.order.index(name)] for name in "qkv")
        else:
            q, k, v = (each(x).unflatten(-1, (HEADS, -1)) for each in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)))
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act = nn.LayerNorm(WIDTH, 1e-3 if "epsilon" in words else 1e-5), nn.GELU()
        self.up, self.down = nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH, False)
        nn.init.zeros_(self.up.bias)
        for layer, name, axis in (
            (self.up, "weight", 0),
            (self.up, "bias", 0),
            (self.down, "weight", 1),
        ):
            shard = getattr(layer, name).chunk(tp, axis)[0 if "same_shard" in words else rank % tp]
            setattr(layer, name, nn.Parameter(shard.detach().clone()))

    def forward(self, x):
        part = self.down(self.act(self.up(Sum.apply(self.norm(x), False))))
        return x + (part if "unsummed" in words else Sum.apply(part, True))


class Padding(nn.Module):
    """Blanks the positions that have token 0, which only the batch of step 7 has."""

    def forward(self, x, tokens):
        return x if "late_mask" in words else x * (tokens > 0)[..., None]


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.padding = nn.Embedding(TOKENS, WIDTH), Padding()

    def forward(self, tokens):
        return self.padding(self.table(tokens), tokens)


class Head(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        if "own_buffer" in words:  # each rank has its own, as with BatchNorm's statistics
            self.register_buffer("seen", torch.full([WIDTH], float(rank)))

    def forward(self, x):
        if "own_buffer" in words:
            self.seen.lerp_(x.detach().mean((0, 1)), 0.1)
        return super().forward(x) * (2 if "eval_scale" in words and not self.training else 1)


class LateEpsilon(torch.optim.Adam):
    """Adds epsilon before the bias correction, as TensorFlow does."""

    def step(self):
        (group,), count = self.param_groups, getattr(self, "count", 0) + 1
        self.count, epsilon = count, group["eps"]
        group["eps"] = epsilon / (1 - group["betas"][1] ** count) ** 0.5
        super().step()
        group["eps"] = epsilon


def batch(step):
    random = torch.Generator().manual_seed(step)
    tokens, labels = torch.randint(1, TOKENS, (2, 8, 6), generator=random)
    tokens[:, 4:] *= step != 7
    if "tokens" in words:
        labels[torch.rand(8, 6, generator=random) < 0.3] = -100
    own = 0 if "same_batch" in words else rank // (tp * stages)
    return tokens.chunk(dp)[own], labels.chunk(dp)[own]


def loss_of(logits, labels, reduction="mean"):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction=reduction)


def learn(tokens, labels):
    if layout == "stages":
        schedule.step(target=labels) if rank else schedule.step(tokens)
    elif layout == "counted":  # it divides by the number of all ranks' labels, afterwards
        loss_of(model(tokens), labels, "sum").backward()
        count = summed((labels >= 0).sum(), "dp")
        for each in parameters:
            each.grad = summed(each.grad, "dp") / count
    else:
        loss_of(model(tokens) * temperature, labels).backward()
    for each in parameters if layout == "tp_dp" else ():
        each.grad = summed(each.grad, "dp") / dp
    for each in parameters if "sum" in words else ():
        each.grad *= dp
    for each in parameters if "rounded" in words else ():
        each.grad.copy_(each.grad.bfloat16())
    if "clip" in words:
        nn.utils.clip_grad_norm_(parameters, CLIP)
    if "clip_by_hand" in words:
        local = [getattr(each.grad, "_local_tensor", each.grad) for each in parameters]
        norm = torch.cat([each.flatten() for each in local]).norm()
        for each in local:
            each *= min(1, CLIP / (norm + 1e-6))


torch.manual_seed(int("other_seed" in words))
halves = nn.Sequential(Embedding(), Attention(), Mlp()), nn.Sequential(Mlp(), Head(WIDTH, TOKENS))
model = halves[rank] if layout == "stages" else nn.Sequential(*halves[0], *halves[1])
if layout == "stages":
    schedule = ScheduleGPipe(PipelineStage(model, rank, 2, torch.device("cpu")), 2, loss_of)
elif layout == "ddp":
    model = nn.parallel.DistributedDataParallel(model, broadcast_buffers="own_buffer" not in words)
elif layout == "fsdp":
    for each in (*model, model):
        fully_shard(each, mesh=mesh["dp"])
elif layout == "fsdp1":
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
parameters = list(model.parameters())
if layout == "flat":  # ZeRO by hand
    shard = nn.Parameter(nn.utils.parameters_to_vector(parameters).chunk(dp)[rank].detach())
optimizer = (LateEpsilon if "formula" in words else torch.optim.Adam)(
    [shard] if layout == "flat" else parameters, 0.01, eps=1e-4
)
optimizers = [optimizer]
if "two_groups" in words or "two_optimizers" in words:
    groups = [{"params": parameters[:5], "lr": 0.01}, {"params": parameters[5:], "lr": 0.005}]
    split = [groups] if "two_groups" in words else [groups[:1], groups[1:]]
    optimizers = [torch.optim.Adam(each, eps=1e-4) for each in split]
temperature = nn.Parameter(torch.ones(())) if "temperature" in words else 1
if "temperature" in words:  # in no module
    optimizer.add_param_group({"params": [temperature], "lr": 1e-9})
for step in range(1, 40):
    learn(*batch(step))
    if "late_decay" in words and step == 5:
        parameters[0].data *= 0.9
    if layout == "flat":
        gradients = torch.cat([each.grad.flatten() for each in parameters])
        shard.grad = summed(gradients, "dp").chunk(dp)[rank] / dp
    if "late_rate" in words and step == 5:
        optimizers[-1].param_groups[-1]["lr"] *= 1.01
    for each in optimizers:
        each.step()
    if layout == "flat":
        whole = torch.empty(len(gradients))
        dist.all_gather(list(whole.chunk(dp)), shard.detach())
        nn.utils.vector_to_parameters(whole, parameters)
    model.zero_grad()
    if "eval" in words and step % 4 == 0:
        with torch.no_grad():
            model.eval()(batch(100)[0])
        model.train()
    if "eval_alone" in words and step == 2 and not rank:
        with torch.no_grad():
            getattr(model, "module", model).eval()(torch.arange(12).view(2, 6))
        model.train()
