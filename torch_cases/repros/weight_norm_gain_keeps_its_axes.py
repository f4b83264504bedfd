"""weight_norm's gain has as many axes as the weight, where Paddle's is a vector.

That is intended, so this script passes. Both hold the norm of each output channel.

Seen on Torch 2.13.0, on CPU. Run:
python weight_norm_gain_keeps_its_axes.py
"""

import torch

layer = torch.nn.Conv1d(1, 2, 2)
layer.weight.data = torch.tensor([[[3.0, 4.0]], [[6.0, 8.0]]])
torch.nn.utils.parametrizations.weight_norm(layer)
got, right = layer.state_dict()["parametrizations.weight.original0"].tolist(), [[[5]], [[10]]]
assert got == right, f"The gain of a weight of shape [2, 1, 2]: {got}, expected {right}."
