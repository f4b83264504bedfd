"""weight_norm's gain is a vector, where Torch's has as many axes as the weight.

That is intended, so this script passes. Both hold the norm of each output channel.

Seen on Paddle 3.3.1, on CPU. Run:
python weight_norm_gain_is_a_vector.py
"""

import paddle

paddle.set_device("cpu")
layer = paddle.nn.Conv1D(1, 2, 2)
layer.weight.set_value(paddle.to_tensor([[[3.0, 4.0]], [[6.0, 8.0]]]))
paddle.nn.utils.weight_norm(layer)
got, right = layer.state_dict()["weight_g"].tolist(), [5, 10]
assert got == right, f"The gain of a weight of shape [2, 1, 2]: {got}, expected {right}."
