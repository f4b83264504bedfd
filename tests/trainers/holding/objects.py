"""Asks Torch's reader about live objects. Each argument names a function, which asserts."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.testing._internal.distributed.fake_pg import FakeStore

from sameloss.common.state.keys import Role
from sameloss.suite.live.holdings import Holdings
from sameloss.torch_cases.backend.live import precision
from sameloss.torch_cases.backend.live.reader import READER


def layers(model):
    return dict(model.named_modules())


def holdings(model, optimizer):
    return Holdings(READER, [("", layers(model))], [optimizer])


def partial_gradient():
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    mesh, model = dist.init_device_mesh("cpu", (2,)), nn.Linear(2, 3, bias=False)
    model.weight = nn.Parameter(DTensor.from_local(torch.ones(3, 2), mesh, [Replicate()]))
    model.weight.grad = DTensor.from_local(torch.ones(3, 2), mesh, [Partial()])
    held = holdings(model, torch.optim.SGD(model.parameters()))
    assert [each.region.box for each in held.weights(Role.PARAMETER)] == [(3, 2)]
    assert [(each.key.name, each.region) for each in held.gradients()] == [("weight", None)]
    dist.destroy_process_group()


def lost_weights():
    """Two copies are found by their values, and two in order. A temperature is no copy."""
    model = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(4))).bfloat16()
    copies = [model[index].weight.detach().float() for index in (3, 1, 0, 2)]
    optimizer = torch.optim.SGD([*copies, torch.ones(())])
    for index in (1, 2):
        model[index].reset_parameters()
    held = holdings(model, optimizer)
    assert [str(each.key) for each in held.slots()] == [f"{n}.weight master" for n in (3, 1, 0, 2)]
    names = [each.key.name for each in held.weights(Role.PARAMETER)]
    assert names == [*(f"{n}.weight" for n in range(4)), "parameter 4"]


def hook_state():
    def sparsify(state, bucket): ...

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    own, power = (nn.parallel.DistributedDataParallel(nn.Linear(8, 8)) for _ in range(2))
    weight, rest = own.module.weight, torch.ones(2)
    state = {"rest": {weight: rest}, "weights": [weight], "group": dist.group.WORLD, "calls": 3}
    own.register_comm_hook(state, sparsify)
    found = READER.models.hook_state(layers(own))
    assert found == {"sparsify.rest.weight": rest, "sparsify.calls": 3}
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    power.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for _ in range(3):
        power(torch.randn(2, 8)).sum().backward()
    found = READER.models.hook_state(layers(power))
    assert found["powerSGD_hook.iter"] == 3
    assert found["powerSGD_hook.error_dict.0"] is state.error_dict[0]
    assert found["powerSGD_hook.q_memory_dict.0"] is state.q_memory_dict[0]
    dist.destroy_process_group()


def tf32():
    linear, convolution = nn.Linear(1, 1), nn.Conv1d(1, 1, 1)
    assert precision.allows_tf32([convolution]) and not precision.allows_tf32([linear])
    torch.backends.cudnn.allow_tf32 = False
    assert not precision.allows_tf32([convolution])
    torch.set_float32_matmul_precision("high")
    assert precision.allows_tf32([linear])
    assert not READER.models.computes_in(layers(linear))  # on a CPU


for name in sys.argv[1:]:
    globals()[name]()
