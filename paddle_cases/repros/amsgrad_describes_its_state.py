"""sharded_state_dict of AdamW(amsgrad=True) raises, so a flex checkpoint cannot hold it.

Seen on Paddle 3.3.1, on CPU. Run:
python amsgrad_describes_its_state.py
"""

import paddle

for amsgrad in (False, True):
    with paddle.utils.unique_name.guard():
        layer = paddle.nn.Linear(1, 1, bias_attr=False)
        adamw = paddle.optimizer.AdamW(parameters=layer.parameters(), amsgrad=amsgrad)
        layer(paddle.ones([1, 1])).sum().backward()
        adamw.step()
    got, right = len(adamw.sharded_state_dict(layer.sharded_state_dict())), len(adamw.state_dict())
    assert got == right, f"Tensors described with amsgrad={amsgrad}: {got}, expected {right}."
