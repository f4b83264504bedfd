"""Reading a live optimizer's state, for the suite and for `check`.

It avoids `state_dict`, which under sharding is a collective, and which the cases test.
"""

from typing import Any, NamedTuple

from paddle import Tensor
from paddle.optimizer import Optimizer


class Slots(NamedTuple):
    """One parameter's state. It is empty before the first step, or if another rank keeps it."""

    master: Tensor | None
    accumulators: dict[str, Tensor]  # by Paddle's names


def unwrap(optimizer: Any) -> Optimizer | None:
    for attribute in ("_inner_opt", "_optim"):  # fleet's wrappers, and group sharding's
        if (inner := getattr(optimizer, "__dict__", {}).get(attribute)) is not None:
            return unwrap(inner)
    return optimizer if isinstance(optimizer, Optimizer) else None


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [
        parameter
        for entry in optimizer._parameter_list or ()
        for parameter in (entry["params"] if isinstance(entry, dict) else [entry])
    ]


def slots(optimizer: Optimizer, parameter: Tensor) -> Slots:
    """Find a parameter's state. Paddle keys it by the master weight or stage 3 slice, if any."""
    # Not `fw_storage.name`: a forward pass replaces that tensor, and only an update names it again.
    owner = f"slice@{parameter.name}" if hasattr(parameter, "fw_storage") else parameter.name
    if (master := getattr(optimizer, "_master_weights", {}).get(owner)) is not None:
        owner = master.name
    by_name = optimizer._accumulators.items()
    return Slots(master, {name: tensors[owner] for name, tensors in by_name if owner in tensors})
