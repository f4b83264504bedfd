"""On a CPU, the gradient of a LayerNorm's input leaves out the weight if that is frozen.

Seen on Paddle 3.3.1, on CPU. Run:
python frozen_norm_passes_its_gradient.py
"""

import paddle
from paddle import nn


def gradient(is_frozen):
    norm = nn.LayerNorm(3, weight_attr=nn.initializer.Constant(2.0))
    norm.weight.trainable = not is_frozen
    x = paddle.to_tensor([[1.0, 2.0, 4.0]], stop_gradient=False)
    (norm(x) * paddle.to_tensor([1.0, 0.0, 0.0])).sum().backward()
    return round(float(x.grad.numpy()[0, 0]), 4)


got, right = gradient(is_frozen=True), gradient(is_frozen=False)
what = "Gradient through a LayerNorm whose weight of 2 is frozen"
assert got == right, f"{what}: {got}, expected {right}."
