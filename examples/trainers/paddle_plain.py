"""A Paddle trainer that resumes exactly.

sameloss check -- python examples/trainers/paddle_plain.py {dir}
"""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

STEPS, SAVE_EVERY, SAMPLES, BATCH = 100, 4, 40, 8
checkpoint = Path(sys.argv[1]) / "checkpoint.pdstate"

paddle.seed(0)
inputs, targets = paddle.randn([SAMPLES, 16]), paddle.randn([SAMPLES, 1])
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1))
scheduler = paddle.optimizer.lr.CosineAnnealingDecay(0.01, STEPS)
optimizer = paddle.optimizer.AdamW(scheduler, parameters=model.parameters())

done = 0
if checkpoint.exists():
    saved = paddle.load(str(checkpoint))
    model.set_state_dict(saved["model"])
    optimizer.set_state_dict(saved["optimizer"])  # which holds the scheduler's state too
    paddle.set_rng_state(saved["rng"])
    done = saved["step"]

for step in range(done + 1, STEPS + 1):
    # The order is a function of the step, so there is no loader state to save.
    epoch, start = divmod((step - 1) * BATCH, SAMPLES)
    rows = paddle.to_tensor(
        np.random.default_rng(epoch).permutation(SAMPLES)[start : start + BATCH]
    )
    batch = inputs[rows], targets[rows]

    loss = nn.functional.mse_loss(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    scheduler.step()

    if step % SAVE_EVERY == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        draft = checkpoint.with_suffix(".new")
        paddle.save(state | {"rng": paddle.get_rng_state(), "step": step}, str(draft))
        draft.replace(checkpoint)  # a kill in the middle of a save leaves the old one whole
