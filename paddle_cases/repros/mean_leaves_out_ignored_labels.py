"""The mean of cross_entropy counts ignored labels if ignore_index is negative, as its default is.

Seen on Paddle 3.3.1, on CPU. Run:
python mean_leaves_out_ignored_labels.py
"""

import paddle
from paddle.nn import functional


def loss(labels, **options):
    logits = paddle.zeros([len(labels), 5])
    return round(functional.cross_entropy(logits, paddle.to_tensor(labels), **options).item(), 4)


right = loss([1, 2])
control = loss([1, 2, 255, 255], ignore_index=255)
assert control == right, f"Control, with an ignore_index of 255: {control}, expected {right}."
got = loss([1, 2, -100, -100])
assert got == right, f"Loss with half of the labels at -100: {got}, expected {right}."
