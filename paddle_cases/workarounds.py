"""What our trainer does about Paddle's bugs. Each is declared under the name of its known case."""

from collections.abc import Iterable
from typing import Any

import paddle

from sameloss.suite.worker.workarounds import declare


def let_the_scaler_print() -> None:
    """The loss scaler prints `float(scale)` at a skipped step, which raises from NumPy 2.4 on."""
    try:
        float(paddle.ones([1]))
    except TypeError:
        declare("float_of_one_element")
        paddle.Tensor.__float__ = lambda tensor: float(tensor.item())


def copy_what_is_on_the_host(weights: Iterable[Any]) -> None:
    """A background save takes its snapshot by `cpu()`, which copies nothing that is there already.
    On a device too, Adam keeps its powers of beta on the host."""
    for weight in weights:
        if weight.local_tensor.place.is_cpu_place():
            declare("background_save_takes_a_snapshot")
            weight.local_tensor = weight.local_tensor.detach().clone()
