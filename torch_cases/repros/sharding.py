"""Reproductions with sharded optimizers, experts' meshes and split sequences."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, _random
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.nn import functional

from sameloss.suite.backend.context import RankContext
from sameloss.suite.scenarios.known import expect
from sameloss.torch_cases.backend.device import device_of


def _mesh(context: RankContext) -> DeviceMesh:
    return init_device_mesh(device_of(context).type, (context.layout.world,))


def _divided_by_four(context: RankContext, force_sum: bool) -> float:
    """A weight's gradient, where each rank's own is 1."""
    layer = nn.Linear(1, 2, bias=False, device=device_of(context))
    fsdp.fully_shard(layer, mesh=_mesh(context))
    layer.set_gradient_divide_factor(4)
    layer.set_force_sum_reduction_for_comms(force_sum)
    layer(torch.ones(1, device=device_of(context))).sum().backward()
    return float(layer.weight.grad.to_local()[0])


def fsdp2_divides_once(context: RankContext) -> None:
    for force_sum in (False, True):
        what = f"A gradient of 1 over 4, on one rank with force_sum={force_sum}"
        expect(what, _divided_by_four(context, force_sum), 0.25)


def fsdp2_divides_over_gloo(context: RankContext) -> None:
    for force_sum in (True, False):
        what = f"Two gradients of 1 over 4, with force_sum={force_sum}"
        expect(what, _divided_by_four(context, force_sum), 0.5)


def zero_describes_its_state(context: RankContext) -> None:
    layer = nn.Linear(2, 2, device=device_of(context))
    for optimizer in (
        torch.optim.Adam(layer.parameters()),
        ZeroRedundancyOptimizer(layer.parameters(), torch.optim.Adam),
    ):
        layer(torch.ones(2, device=device_of(context))).sum().backward()
        optimizer.step()
        state = dsd.get_optimizer_state_dict(layer, optimizer)["state"]
        expect(f"Whether {type(optimizer).__name__} has some state", bool(state), True)


def adafactor_steps_under_fsdp2(context: RankContext) -> None:
    moved = []
    for sharded in (False, True):
        layer = nn.Linear(4, 4, bias=False, device=device_of(context))
        nn.init.ones_(layer.weight)
        if sharded:
            fsdp.fully_shard(layer, mesh=_mesh(context))
        layer(torch.ones(4, device=device_of(context))).sum().backward()
        torch.optim.Adafactor(layer.parameters(), lr=0.25).step()
        weight = layer.weight.full_tensor() if sharded else layer.weight
        moved.append(round(weight.mean().item(), 4))
    expect("Weights after a step, plain and sharded", moved, [0.75, 0.75])


def muon_resumes_under_tensor_parallelism(context: RankContext) -> None:
    """A sharded table's gradient is whole on each rank, and Muon's momentum takes after it."""
    device, mesh, folder = device_of(context), _mesh(context), context.folder / "checkpoints"

    def build() -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.manual_seed(0)
        table = nn.Embedding(32, 8).to(device)
        parallelize_module(table, mesh, RowwiseParallel(input_layouts=Replicate()))
        return table, torch.optim.Muon(table.parameters(), lr=0.1)

    def step(table: nn.Module, muon: torch.optim.Optimizer) -> torch.Tensor:
        table(torch.arange(32, device=device)).square().sum().backward()
        muon.step()
        muon.zero_grad()
        return table.weight.full_tensor()

    first, second = build(), build()
    step(*first)
    dcp.save(dict(enumerate(dsd.get_state_dict(*first))), checkpoint_id=folder)
    state = dict(enumerate(dsd.get_state_dict(*second)))
    dcp.load(state, checkpoint_id=folder)
    dsd.set_state_dict(*second, model_state_dict=state[0], optim_state_dict=state[1])
    same = torch.equal(step(*first), step(*second))
    expect("Whether the step after a resume gives the same weights", same, True)


def partial_gradient_divides_in_place(context: RankContext) -> None:
    """A pipeline divides by its micro-batches so, and a sequence-parallel norm's is Partial."""
    for placement, own in ((Replicate(), 8.0), (Partial(), 4.0)):
        values = torch.full((2,), own, device=device_of(context))
        gradient = DTensor.from_local(values, _mesh(context), [placement])
        gradient.div_(4)
        expect(f"A {placement!r} gradient of 8 over 4", gradient.full_tensor()[0].item(), 2.0)


def shards_draw_different_masks(context: RankContext) -> None:
    torch.manual_seed(0)
    _random.manual_seed(0, mesh := _mesh(context))  # this starts the tracker, where there is one
    ones = DTensor.from_local(torch.ones(64, device=device_of(context)), mesh, [Shard(0)])
    first, second = functional.dropout(ones).full_tensor().chunk(2)
    expect("Whether the two shards' masks are equal", torch.equal(first, second), False)


def context_parallel_runs_on_cpu(context: RankContext) -> None:
    torch.manual_seed(0)
    x = torch.randn(1, 1, 8, 8).to(device_of(context))
    whole = functional.scaled_dot_product_attention(x, x, x, is_causal=True).sum()
    with context_parallel(_mesh(context), buffers=[x], buffer_seq_dims=[2]):
        total = functional.scaled_dot_product_attention(x, x, x, is_causal=True).sum()
    dist.all_reduce(total)
    expect("Sum of the attention's outputs", round(total.item(), 3), round(whole.item(), 3))
