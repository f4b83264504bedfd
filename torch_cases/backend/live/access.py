"""Reads and sets the state of a user's Torch optimizer, for `save_portable` and `load_portable`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import optim
from torch.optim.optimizer import _get_scalar_dtype

from sameloss.common.arrays import Array
from sameloss.common.errors import UsageError, require
from sameloss.common.state.dtypes import dtype_of
from sameloss.common.state.slots import TORCH_SLOTS
from sameloss.suite.live.handover import places
from sameloss.torch_cases.backend.live import optimizers, tensors
from sameloss.torch_cases.backend.live.adapters import deepspeed
from sameloss.torch_cases.backend.live.adapters.classes import is_from


def access(optimizer: Any) -> "Access":
    kind = type(optimizer)
    is_flat = deepspeed.is_wrapper(kind) or is_from(kind, "megatron.core", "DistributedOptimizer")
    require(
        not (is_flat or hasattr(optimizer, "consolidate_state_dict")),
        f"{kind.__name__} is sharded in a way that a hand-over does not carry",
    )
    inner = optimizers.unwrap(optimizer) or optimizer
    # Not `isinstance`: a subclass may give the slots another meaning.
    if type(inner) not in (optim.SGD, optim.Adam, optim.AdamW):
        raise UsageError(
            "the optimizer of a Torch model must be SGD, Adam or AdamW of torch.optim, "
            f"not {type(inner).__module__}.{type(inner).__name__}"
        )
    return Access(inner)


class Access:
    def __init__(self, optimizer: Any) -> None:
        self.optimizer, groups = optimizer, optimizer.param_groups
        self._groups = {id(each): group for group in groups for each in group["params"]}
        self._places = places([group["params"] for group in groups])
        if isinstance(optimizer, optim.SGD):
            self.kind = "SGD with momentum" if any(g["momentum"] for g in groups) else "SGD"
        else:
            is_decoupled = any(g.get("decoupled_weight_decay") for g in groups)
            self.kind = "AdamW" if is_decoupled or type(optimizer) is optim.AdamW else "Adam"

    def slot_types(self, parameter: Any) -> dict[str, str]:
        group = self._groups[id(parameter)]
        if isinstance(self.optimizer, optim.SGD):
            names = ["momentum"] if group["momentum"] else []
        else:
            names = ["exp_avg", "exp_avg_sq"] + (["max_exp_avg_sq"] if group["amsgrad"] else [])
        return dict.fromkeys(names, dtype_of(parameter))

    def place(self, parameter: Any) -> tuple[int, int] | None:
        return self._places.get(id(parameter))

    def betas(self, parameter: Any) -> tuple[float, ...]:
        return tuple(map(float, self._groups[id(parameter)].get("betas", ())))

    def slots(self, parameter: Any) -> dict[str, Any]:
        state = optimizers.slots(self.optimizer, parameter)
        own = {name: state.get(TORCH_SLOTS.get(name, name)) for name in self.slot_types(parameter)}
        found = {name: each for name, each in own.items() if each is not None}
        require(
            all(_layout(each) == _layout(parameter) for each in found.values()),
            "the optimizer's state is not sharded as its parameters are",
        )
        # SGD's momentum is sparse where the gradient is.
        return {name: each.to_dense() if each.is_sparse else each for name, each in found.items()}

    def steps(self, parameter: Any) -> int | None:
        step = optimizers.slots(self.optimizer, parameter).get("step")
        return None if step is None else int(step)

    def restore(self, parameter: Any, slots: Mapping[str, Array], steps: int | None) -> None:
        self.optimizer.state.pop(parameter, None)
        for name, values in slots.items():
            tensor = torch.empty_like(parameter)
            local = tensors.local(tensor)
            tensors.assign(local, values.reshape(tuple(local.shape)))
            self.optimizer.state[parameter][TORCH_SLOTS.get(name, name)] = tensor
        if steps is not None:
            group = self._groups[id(parameter)]
            device = parameter.device if group["fused"] or group["capturable"] else "cpu"
            dtype = _get_scalar_dtype(is_fused=group["fused"])
            self.optimizer.state[parameter]["step"] = torch.tensor(steps, dtype=dtype).to(device)

    def wants_master(self, parameter: Any) -> bool:
        return False

    def master(self, parameter: Any) -> Any:
        return None

    def restore_master(self, parameter: Any, values: Array) -> None:
        raise TypeError("Torch's optimizers keep no master weights")


def _layout(tensor: Any) -> object:
    return tensor.shape, getattr(tensor, "placements", None), getattr(tensor, "device_mesh", None)
