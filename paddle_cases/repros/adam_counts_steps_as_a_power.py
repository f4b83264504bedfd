"""Adam keeps no step count, but beta to the power t + 1, as a running product in fp32.

That is intended, so this script passes. A count that is derived from the power must be rounded.

Seen on Paddle 3.3.1, on CPU. Run:
python adam_counts_steps_as_a_power.py
"""

import math

import numpy as np
import paddle

weight = paddle.create_parameter([1], "float32")
adam = paddle.optimizer.Adam(beta2=0.999, parameters=[weight])
weight.sum().backward()
for _ in range(100):
    adam.step()
(power,) = (value.item() for key, value in adam.state_dict().items() if "beta2_pow" in key)

gap = abs(power / 0.999**101 - 1)
bound = 101 * np.finfo(np.float32).eps  # each factor and each product rounds by half an epsilon
print(f"After 100 steps the power of beta2 is off by {gap:.2g}, bound {bound:.2g}")
exponent = round(math.log(power, 0.999))
assert exponent == 101, f"Exponent of beta2 after 100 steps: {exponent}, expected 101."
assert gap <= bound, f"A relative gap of {gap:.2g} is within {bound:.2g}: False, expected True."
