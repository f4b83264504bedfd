"""BatchNorm's running variance divides by n, where Torch's divides by n - 1.

That is intended, so this script passes. `momentum` is the share of the old value, and the layer
counts no batches. A device has kernels of its own, which this script does not try.

Seen on Paddle 3.3.1, on CPU. Run:
python running_variance_is_biased.py
"""

import paddle

paddle.set_device("cpu")
norm = paddle.nn.BatchNorm1D(1, momentum=0.75)
norm(paddle.to_tensor([[0.0], [4.0]]))
got, right = norm._variance.item(), 0.75 * 1 + 0.25 * 4
assert got == right, f"Running variance after the batch [0, 4]: {got}, expected {right}."
keys, expected = sorted(norm.state_dict()), ["_mean", "_variance", "bias", "weight"]
assert keys == expected, f"The layer's state: {keys}, expected {expected}."
