"""A flex load gives a fresh AdamW none of its saved moments. It should load them, or raise.

Seen on Paddle 3.3.1, on CPU. Run:
python flex_load_fills_a_fresh_optimizer.py
"""

import tempfile

import paddle
import paddle.distributed as dist


def job(steps):
    layer = paddle.nn.Linear(1, 1, bias_attr=False)
    adamw = paddle.optimizer.AdamW(parameters=layer.parameters())
    for _ in range(steps):
        layer(paddle.ones([1, 1])).sum().backward()
        adamw.step()
        adamw.clear_grad()
    weights = layer.sharded_state_dict()
    return adamw, {**weights, **adamw.sharded_state_dict(weights)}


def moments_loaded(folder, steps):
    adamw, state = job(steps)
    dist.load_state_dict(state, folder)
    return [round(each.item(), 4) for key, each in adamw.state_dict().items() if "moment1" in key]


with tempfile.TemporaryDirectory() as folder:
    dist.save_state_dict(job(2)[1], folder)
    got, right = moments_loaded(folder, 1), [0.19]
    what = "Moments loaded into"
    assert got == right, f"{what} an optimizer that has stepped: {got}, expected {right}."
    try:
        got = moments_loaded(folder, 0)
    except Exception as refusal:
        print("Refused, which is right too:", refusal)
assert got == right, f"{what} a fresh optimizer, with no error: {got}, expected {right}."
