"""Shows the probe Paddle's kinds of object, and asserts what it makes of them."""

import sys

import paddle
from paddle import nn

from sameloss.paddle_cases.backend.live.reader import READER
from sameloss.suite.check.probe.inventory import Inventory
from sameloss.suite.check.probe.observation import Observation
from sameloss.suite.check.probe.values import Values
from sameloss.suite.live.pieces import PIECE


def marks_of(batch=None, loss=None, **given):
    objects = Inventory([READER])
    for role, value in given.items():
        objects.give(role, value)
    seen = Observation(objects)
    Values([READER]).mean(loss), seen.tensors.sampled_gradients(), seen.tensors.sampled_weights()
    state = seen.generators() | seen.modes() | seen.tensors.updated() | seen.tensors.buffers()
    state |= seen.tensors.gradients()
    marks = {key.path: mark for key, mark in (state | seen.optimizers()).items()}
    return marks | {"data/batch": Values([READER]).fingerprint(batch)}


def mark(tensor):
    return marks_of(batch=tensor)["data/batch"]


def train(watched):
    paddle.seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 4))
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
    optimizer = paddle.optimizer.AdamW(0.01, parameters=groups)
    for _ in range(2):
        batch = paddle.randn([4, 4])
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if watched:
            marks_of(model=model, optimizer=optimizer, batch=batch, loss=loss)
    return marks_of(model=model, optimizer=optimizer)


# Equal although the second model's parameters have other automatic names.
assert train(watched=True) == train(watched=False)
assert "optimizer/2.weight/moment1" in train(watched=False)
for shape in [(7, 5), (3, PIECE // 2 + 1), (2, PIECE + 3)]:
    dense = paddle.rand(shape)
    turned = dense.T
    strides = turned.strides
    assert mark(dense) == mark(dense.numpy()) != mark(turned) == mark(dense.numpy().T)
    assert turned.strides == strides
half = paddle.to_tensor([1.0, 2.0]).astype("bfloat16")
assert mark(half[0]) != mark(half[1])
assert Values([READER]).mean(half) == 1.5
assert Values([READER]).mean(paddle.to_tensor([2.0])) == 2
assert "torch" not in sys.modules
