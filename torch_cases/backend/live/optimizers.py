"""Reads Torch's optimizers without `state_dict`, which may be a collective and is under test."""

from typing import Any

from torch import Tensor, optim, stack, zeros, zeros_like

from sameloss.common.models.table import Parameter
from sameloss.common.optimizers.rule import STEP
from sameloss.common.spec.recipe import Optimizer
from sameloss.common.state.slots import TORCH_SLOTS
from sameloss.suite.live.protocol import OptimizerState, Settings
from sameloss.torch_cases.backend.live.tensors import local

NEUTRAL = {"eps": "epsilon", "lr": "learning rate"}
RULES = ("lr", "eps", "momentum", "dampening", "nesterov", "amsgrad", "maximize")


def unwrap(optimizer: Any) -> optim.Optimizer | None:
    """Unwrap the optimizer of Accelerate, Lightning, DeepSpeed or ZeroRedundancyOptimizer."""
    for attribute in ("optimizer", "optim"):
        inner = getattr(optimizer, attribute, None)
        if inner is not optimizer and hasattr(inner, "param_groups"):
            return unwrap(inner)
    return optimizer if isinstance(optimizer, optim.Optimizer) else None


def parameters(optimizer: optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def slots(optimizer: optim.Optimizer, parameter: Tensor) -> dict[str, Any]:
    """A parameter's state, under Torch's names. It is empty before the first step."""
    return dict(optimizer.state.get(parameter, {}))


def state_or_zeros(
    optimizer: optim.Optimizer, parameter: Tensor, row: Parameter, spec: Optimizer
) -> dict[str, Tensor]:
    """The parameter's state, or what the first step would start it from."""
    step_device = parameter.device if spec.implementation == "fused" else "cpu"

    def start_of(slot: str) -> Tensor:
        if slot == STEP:
            return zeros((), device=step_device)
        if hasattr(optimizer, "_new_buffer"):  # torchao decides which moments it quantizes
            return optimizer._new_buffer(parameter, signed=slot not in spec.rule.squared_slots)
        return zeros_like(parameter)

    return slots(optimizer, parameter) or {
        TORCH_SLOTS.get(slot, slot): start_of(slot) for slot in spec.slots(row)
    }


def inside(given: Any) -> list[Any]:
    held = getattr(given, "__dict__", {})
    for name in ("optimizers", "chained_optimizers"):  # as torchtitan and Megatron keep them
        if isinstance(inner := held.get(name), list | tuple | dict):
            members = inner.values() if isinstance(inner, dict) else inner
            return [each for member in members for each in inside(member)]
    if (plain := unwrap(given)) is None:
        return []
    return [plain] if plain is given else inside(plain)


def state(optimizer: Any) -> OptimizerState:
    groups, listed = optimizer.param_groups, parameters(optimizer)
    # DeepSpeed's stage 3 lists its master copies only while it updates them.
    held = list({id(p): p for p in (*optimizer.state, *listed) if isinstance(p, Tensor)}.values())
    order = {id(parameter): index for index, parameter in enumerate(listed)}
    held.sort(key=lambda parameter: order.get(id(parameter), len(order)))
    found = [(p, *slot) for p in held for slot in slots(optimizer, p).items()]
    steps = [value for _, name, value in found if name == "step"]
    steps += [group["step"] for group in groups if "step" in group]
    return OptimizerState(
        held,
        [slot for slot in found if slot[1] != "step"],
        [float(group["lr"]) for group in groups if group.get("lr") is not None],
        lambda: {"step count": {f"{step:.0f}" for step in _numbers(steps)}},
        [{k: v for k, v in g.items() if k != "params" and "lr" not in k} for g in groups],
    )


def _numbers(values: list[Any]) -> list[float]:
    """Read scalars with one wait for each device: a fused optimizer keeps its counts there."""
    found = [float(value) for value in values if not isinstance(value, Tensor)]
    by_device: dict[Any, list[Tensor]] = {}
    for value in values:
        if isinstance(value, Tensor):
            by_device.setdefault(value.device, []).append(local(value).reshape(()))
    return found + [number for each in by_device.values() for number in stack(each).tolist()]


def rules(optimizer: Any) -> dict[int, Settings]:
    found: dict[int, Settings] = {}
    for group in optimizer.param_groups:
        rule = {NEUTRAL.get(name, name): group[name] for name in RULES if name in group}
        rule |= dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
        is_apart = group.get("decoupled_weight_decay") or isinstance(optimizer, optim.AdamW)
        decay = group.get("weight_decay", 0.0)
        rule["weight decay"] = decay if is_apart else 0.0
        rule["L2 penalty"] = 0.0 if is_apart else decay
        found |= {id(parameter): rule for parameter in group["params"]}
    return found
