"""Reads Paddle's optimizers without `state_dict`, which may be a collective and is under test."""

import re
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.optimizer import AdamW, Optimizer

from sameloss.suite.live.protocol import MASTER, OptimizerState, Settings

NEUTRAL = {"use_nesterov": "nesterov"}
RULES = ("epsilon", "momentum", "use_nesterov", "amsgrad", "beta1", "beta2")


class Slots(NamedTuple):
    """One parameter's state. It is empty before the first step, or if another rank keeps it."""

    master: Tensor | None
    accumulators: dict[str, Tensor]  # by Paddle's names


def chain(optimizer: Any) -> list[Any]:
    """List its wrappers from the outside in, and then what they wrap."""
    for attribute in ("_inner_opt", "_optim"):  # fleet's wrappers, and group sharding's
        inner = getattr(optimizer, "__dict__", {}).get(attribute)
        if inner is not None and inner is not optimizer:  # stage 3's holds itself
            return [optimizer, *chain(inner)]
    return [optimizer]


def unwrap(optimizer: Any) -> Optimizer | None:
    return inner if isinstance(inner := chain(optimizer)[-1], Optimizer) else None


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [
        parameter
        for entry in optimizer._parameter_list or ()
        for parameter in (entry["params"] if isinstance(entry, dict) else [entry])
    ]


def slots(optimizer: Optimizer, parameter: Tensor) -> Slots:
    """Find a parameter's state. Paddle keys it by the master weight or stage 3 slice, if any."""
    owner = stepped_name(parameter)
    if (master := getattr(optimizer, "_master_weights", {}).get(owner)) is not None:
        master = _as_tensor(master)
        owner = master.name
    by_name = optimizer._accumulators.items()
    return Slots(master, {name: tensors[owner] for name, tensors in by_name if owner in tensors})


def stepped_name(parameter: Tensor) -> str:
    # Not `fw_storage.name`: a forward pass replaces that tensor, and only an update names it again.
    return f"slice@{parameter.name}" if hasattr(parameter, "fw_storage") else str(parameter.name)


def _as_tensor(loaded: Any) -> Any:
    """`set_state_dict` keeps what it is given, which may be an array."""
    is_array = isinstance(loaded, np.ndarray)
    return paddle.to_tensor(loaded, place=paddle.CPUPlace()) if is_array else loaded


def inside(given: Any) -> list[Any]:
    return [] if (plain := unwrap(given)) is None else [plain]


def state(optimizer: Any) -> OptimizerState:
    return state_of(optimizer, parameters(optimizer))


def state_of(optimizer: Any, held: list[Tensor]) -> OptimizerState:
    found, loaded = [], _loaded(optimizer)
    prefix = f"{optimizer._name}_" if optimizer._name else ""
    for parameter in held:
        master, accumulators = slots(optimizer, parameter)
        found += [] if master is None else [(parameter, MASTER, master)]
        # Each kind of sharding has its own name for a master, and the slots are named after that.
        name = stepped_name(parameter)
        for owner in (f"{name}_fp32_master_0", name, name.removeprefix("slice@")):
            accumulators = accumulators or loaded.get(owner, {})
        found += [(parameter, s.removeprefix(prefix), each) for s, each in accumulators.items()]

    def counts() -> dict[str, set[str]]:
        powers = (tensor for _, name, tensor in found if name == "beta2_pow_acc")
        return {"beta2 power": {f"{tensor.item():.5g}" for tensor in powers}}

    return OptimizerState(held, found, [optimizer.get_lr()], counts)


def _loaded(optimizer: Any) -> dict[str, dict[str, Any]]:
    """The slots that were loaded, by their owner. They wait aside until the first update."""
    found: dict[str, dict[str, Any]] = {}
    if not optimizer._accumulators_holder:
        return found
    kind = type(optimizer)  # it has its slots' names as `_moment1_acc_str` and so on
    names = "|".join(str(getattr(kind, key)) for key in dir(kind) if key.endswith("_str"))
    prefix = re.escape(f"{optimizer._name}_") if optimizer._name else ""
    pattern = re.compile(rf"(.+?)_{prefix}({names})_\d+")
    for key, tensor in optimizer._accumulators_holder.items():
        if match := pattern.fullmatch(key):
            found.setdefault(match[1], {})[match[2]] = _as_tensor(tensor)
    return found


def rules(optimizer: Any) -> dict[int, Settings]:
    groups = optimizer._param_groups
    groups = groups if groups and isinstance(groups[0], dict) else [{"params": groups}]
    # Stepping a group overwrites the attributes with its own settings.
    defaults = {
        name: vars(optimizer)[f"_{name}"] for name in RULES if f"_{name}" in vars(optimizer)
    }
    defaults |= getattr(optimizer, "_default_dict", {})
    found = {}
    for group in groups:
        given = defaults | group
        shared = {NEUTRAL.get(name, name): given[name] for name in RULES if name in given}
        for parameter in group["params"]:
            rate = {"learning rate": _rate(optimizer, parameter)}
            found[id(parameter)] = shared | rate | _decay(optimizer, given, parameter)
    return found


def _rate(optimizer: Any, parameter: Any) -> float:
    """A group's `learning_rate` is a factor, which Paddle stores in its parameters."""
    factor = getattr(parameter, "optimize_attr", {}).get("learning_rate", 1.0)
    ratio = getattr(optimizer, "_lr_ratio", None)
    return float(optimizer.get_lr() * factor * (ratio(parameter) if ratio else 1.0))


def _decay(optimizer: Any, group: Settings, parameter: Any) -> Settings:
    if isinstance(optimizer, AdamW):
        applies = optimizer._apply_decay_param_fun
        decay = group["weight_decay"] if applies is None or applies(parameter.name) else 0.0
        return {"weight decay": decay, "L2 penalty": 0.0}
    regularizer = getattr(parameter, "regularizer", None) or optimizer.regularization
    penalty = getattr(regularizer, "_coeff", group.get("regularization_coeff", 0.0))
    return {"weight decay": 0.0, "L2 penalty": penalty}
