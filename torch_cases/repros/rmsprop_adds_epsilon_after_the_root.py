"""RMSprop divides by sqrt(mean square) + epsilon, where Paddle's has epsilon under the root.

That is intended, so this script passes. The numbers are chosen so that nothing is rounded.

Seen on Torch 2.13.0, on CPU. Run:
python rmsprop_adds_epsilon_after_the_root.py
"""

import torch

weight = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.RMSprop([weight], lr=95, alpha=0.75, eps=16)
(6 * weight).sum().backward()  # so the mean square is 0.25 * 36 = 9
optimizer.step()
got, right = weight.item(), -95 * 6 / (9**0.5 + 16)
assert got == right, f"The weight after one step: {got}, expected {right}."
