"""One model in both frameworks: `ported.py torch`, `ported.py paddle` or `ported.py careless`.

The careless port keeps Paddle's default epsilon, where the original set its own.
"""

import sys

import numpy as np

from sameloss import probe

random = np.random.RandomState(0)
weight, x, y = (random.randn(*shape).astype("float32") for shape in ((4, 8), (32, 8), (32, 4)))
if sys.argv[1] == "torch":
    import torch

    model, x, y = torch.nn.Linear(8, 4, bias=False), torch.tensor(x), torch.tensor(y)
    model.weight.data = torch.tensor(weight)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-2)
    clear = optimizer.zero_grad
else:
    import paddle

    model, x, y = paddle.nn.Linear(8, 4, bias_attr=False), paddle.to_tensor(x), paddle.to_tensor(y)
    model.weight.set_value(weight.T.copy())
    settings = {} if sys.argv[1] == "careless" else {"epsilon": 1e-2}
    optimizer = paddle.optimizer.AdamW(0.05, parameters=model.parameters(), **settings)
    clear = optimizer.clear_grad

for step in range(1, 9):
    loss = ((model(x) - y) ** 2).mean()
    loss.backward()
    optimizer.step()
    clear()
    probe.step(step, loss=loss, model=model, optimizer=optimizer)
