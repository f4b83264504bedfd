"""Adam rounds beta2 to fp32 before it takes 1 - beta2, where Torch rounds afterwards.

So with 0.999, the second moment is smaller than Torch's by 1.3e-5 of itself. The bias correction
has the same rounded beta2 and makes up for it, so this script passes.

Seen on Paddle 3.3.1, on CPU. Run:
python adam_rounds_beta_first.py
"""

import numpy as np
import paddle

paddle.set_device("cpu")
weight = paddle.create_parameter([1], "float32")
adam = paddle.optimizer.Adam(beta2=0.999, parameters=[weight])
weight.sum().backward()
adam.step()
(got,) = (value.item() for key, value in adam.state_dict().items() if "moment2_0" in key)

right = 1 - float(np.float32(0.999))
print(f"The second moment is off 0.001 by {got / 0.001 - 1:.2g} of itself")
assert got == right, f"Second moment after a gradient of 1: {got}, expected {right}."
