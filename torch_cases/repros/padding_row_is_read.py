"""Embedding(padding_idx=0) returns row 0 as it was loaded, where Paddle's returns zeros.

That is intended, so this script passes.

Seen on Torch 2.13.0, on CPU. Run:
python padding_row_is_read.py
"""

import sys

import torch

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
table = torch.nn.Embedding(2, 2, padding_idx=0, device=device)
right = [[1, 2], [3, 4]]
table.load_state_dict({"weight": torch.tensor(right, dtype=torch.float32)})
rows = table(torch.arange(2, device=device)).tolist()
assert rows == right, f"Rows of a table whose row 0 is padding: {rows}, expected {right}."
