"""BatchNorm's running variance divides by n - 1, where Paddle's divides by n.

That is intended, so this script passes. `momentum` is the share of the new batch.

Seen on Torch 2.13.0, on CPU. Run:
python running_variance_is_unbiased.py
"""

import torch

norm = torch.nn.BatchNorm1d(1, momentum=0.25)
norm(torch.tensor([[0.0], [4.0]]))
got, right = norm.running_var.item(), 0.75 * 1 + 0.25 * 8
assert got == right, f"Running variance after the batch [0, 4]: {got}, expected {right}."
got = norm.num_batches_tracked.item()
assert got == 1, f"Batches counted: {got}, expected 1."
