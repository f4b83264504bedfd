"""ClipGradByGlobalNorm clips each parameter group by its own norm, and not by the global one.

Seen on Paddle 3.3.1, on CPU. Run:
python clip_spans_parameter_groups.py
"""

import math

import paddle

for what in ("one group", "two groups"):
    weights = [paddle.create_parameter([1], "float32", is_bias=True) for _ in range(2)]  # zeros
    parameters = weights if what == "one group" else [{"params": [each]} for each in weights]
    sgd = paddle.optimizer.SGD(1.0, parameters, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
    (3 * weights[0] + 4 * weights[1]).sum().backward()
    sgd.step()
    length = round(math.hypot(*(weight.item() for weight in weights)), 4)
    assert length == 1, f"Length of a step clipped to 1, in {what}: {length}, expected 1."
