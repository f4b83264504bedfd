"""What our trainer does about Paddle's bugs. Each is declared under the name of its known case."""

import paddle

from sameloss.suite.worker.workarounds import declare


def let_the_scaler_print() -> None:
    """The loss scaler prints `float(scale)` at a skipped step, which raises from NumPy 2.4 on."""
    try:
        float(paddle.ones([1]))
    except TypeError:
        declare("float_of_one_element")
        paddle.Tensor.__float__ = lambda tensor: float(tensor.item())
