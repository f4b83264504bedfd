"""The two kinds of arithmetic in which Transformers acts as the referee.

Neither uses Torch's float32 kernels. So a broken one cannot widen the bound that it is held to.
"""

from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sameloss.common.arrays import Array

PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)


class Float64(TorchFunctionMode):
    """Answers each request for float32 with float64, since models cast their norms and softmax.

    It also keeps the scores among which `topk` chooses, as a router does.
    """

    def __init__(self) -> None:
        super().__init__()
        self.choices: list[tuple[Array, int]] = []  # descending scores, and how many are taken

    def __torch_function__(
        self, function: Any, _types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        def widened(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        options = {name: widened(value) for name, value in (options or {}).items()}
        function = torch.Tensor.double if function is torch.Tensor.float else function
        result = function(*map(widened, arguments), **options)
        if function in (torch.topk, torch.Tensor.topk):
            scores = np.sort(arguments[0].numpy(force=True), -1)[..., ::-1]
            self.choices.append((scores, result[0].shape[-1]))
        return result


class RoundedToFloat32(TorchDispatchMode):
    """Rounds the result of each float64 operation, as a float32 kernel would.

    A matrix product also rounds along its sums, so NumPy computes those in float32.
    """

    def __torch_dispatch__(
        self, operation: Any, _types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        if operation in PRODUCTS:
            left, right = (each.numpy(force=True).astype(np.float32) for each in arguments)
            return torch.from_numpy(left @ right).double()
        result = operation(*arguments, **options or {})
        for each in () if operation.is_view else tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.dtype is torch.float64:
                values = each.numpy(force=True)
                with np.errstate(over="ignore"):  # masks use the lowest number of their type
                    rounded = values.astype(np.float32)
                np.copyto(values, rounded, where=np.isfinite(rounded))
        return result
