"""RMSProp divides by sqrt(mean square + epsilon), where Torch's adds epsilon after the root.

That is intended, so this script passes. The numbers are chosen so that nothing is rounded. A device
has kernels of its own, which this script does not try.

Seen on Paddle 3.3.1, on CPU. Run:
python rmsprop_adds_epsilon_under_the_root.py
"""

import paddle

paddle.set_device("cpu")
weight = paddle.create_parameter([1], "float32", is_bias=True)  # a bias starts at zero
optimizer = paddle.optimizer.RMSProp(95.0, rho=0.75, epsilon=16.0, parameters=[weight])
(6 * weight).sum().backward()  # so the mean square is 0.25 * 36 = 9
optimizer.step()
got, right = weight.item(), -95 * 6 / (9 + 16) ** 0.5
assert got == right, f"The weight after one step: {got}, expected {right}."
