"""In float64, Momentum and BatchNorm still round their settings to fp32, where Torch does not.

The operators declare them as floats, so this script passes.

Seen on Paddle 3.3.1, on CPU. Run:
python float64_has_fp32_settings.py
"""

import numpy as np
import paddle

paddle.set_device("cpu")
paddle.set_default_dtype("float64")
rounded = float(np.float32(0.9))

weight = paddle.create_parameter([1], "float64")
sgd = paddle.optimizer.Momentum(momentum=0.9, parameters=[weight])
weight.sum().backward()
sgd.step()
sgd.step()
(got,), right = (value.item() for value in sgd.state_dict().values()), 1 + rounded
assert got == right, f"Velocity after two gradients of 1: {got}, expected {right}."

norm = paddle.nn.BatchNorm1D(1, momentum=0.9)
norm(paddle.zeros([2, 1]))
got = norm._variance.item()
assert got == rounded, f"Running variance after a constant batch: {got}, expected {rounded}."
