"""Reading a live optimizer's state, for the suite and for `check`.

It avoids `state_dict`, which under FSDP is a collective, and which the cases test.
"""

from typing import Any

from torch import Tensor, optim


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
