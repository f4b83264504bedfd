"""Embedding(padding_idx=0) returns zeros whatever row 0 holds, where Torch's returns the row.

That is intended, so this script passes.

Seen on Paddle 3.3.1, on CPU. Run:
python padding_row_is_zeros.py
"""

import paddle

table = paddle.nn.Embedding(2, 2, padding_idx=0)
table.set_state_dict({"weight": paddle.to_tensor([[1.0, 2.0], [3.0, 4.0]])})
got, right = table.weight.tolist(), [[1, 2], [3, 4]]
assert got == right, f"The table after loading: {got}, expected {right}."
got, right = table(paddle.arange(2)).tolist(), [[0, 0], [3, 4]]
assert got == right, f"Rows of a table whose row 0 is padding: {got}, expected {right}."
