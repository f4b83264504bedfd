"""Only AdamW has sharded_state_dict, so a flex checkpoint can hold no other optimizer.

Seen on Paddle 3.3.1, on CPU. Run:
python every_optimizer_describes_its_state.py
"""

import paddle
from paddle.optimizer import Adam, AdamW, Lamb, Momentum

for kind in (AdamW, Adam, Lamb, Momentum):
    layer = paddle.nn.Linear(1, 1, bias_attr=False)
    optimizer = kind(parameters=layer.parameters())
    layer(paddle.ones([1, 1])).sum().backward()
    optimizer.step()
    got = len(optimizer.sharded_state_dict(layer.sharded_state_dict()))
    right = len(optimizer.state_dict())
    assert got == right, f"Tensors that {kind.__name__} describes: {got}, expected {right}."
