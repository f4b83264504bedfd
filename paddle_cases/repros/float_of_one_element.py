"""float() of a tensor of shape [1] raises from NumPy 2.4. NumPy 1.25 to 2.3 warn of it.

Seen on Paddle 3.3.1 with NumPy 2.4, on CPU. Run:
python float_of_one_element.py
"""

import warnings

import paddle

with warnings.catch_warnings():
    warnings.filterwarnings("error", "Conversion of an array with ndim > 0")
    got = float(paddle.full([1], 2.5))
assert got == 2.5, f"float() of a tensor of shape [1]: {got}, expected 2.5."
