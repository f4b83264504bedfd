"""A Paddle trainer on the second test device, whose dropout draws from two generators.

Arguments: the folder, and the generators that it fails to load: `global` or `tracker`.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddle.nn.functional import dropout

path, lost = Path(sys.argv[1], "state.pdparams"), sys.argv[2:]
paddle.set_device("testdevice:1")
tracker = get_rng_state_tracker()
tracker.add("heads", 1)
paddle.seed(0)
model, done = paddle.nn.Linear(8, 8), 0
model.weight.set_value(np.eye(8, dtype="float32"))
optimizer = paddle.optimizer.SGD(0.1, model.parameters())
if path.exists():
    saved = paddle.load(str(path))
    done = saved["step"]
    model.set_state_dict(saved["model"])
    if "global" not in lost:
        paddle.set_rng_state(saved["rng"])
    if "tracker" not in lost:
        tracker.set_states_tracker(saved["rng_tracker"])

for step in range(done + 1, 30):
    output = dropout(model(paddle.to_tensor(np.random.RandomState(step).randn(4, 8), "float32")))
    with tracker.rng_state("heads"):
        output = dropout(output)
    (output * output).mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    if step % 4 == 0:
        generators = {"rng": paddle.get_rng_state(), "rng_tracker": tracker.get_states_tracker()}
        paddle.save({"model": model.state_dict(), "step": step, **generators}, str(path))
