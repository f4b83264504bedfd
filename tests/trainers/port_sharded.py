"""A Paddle model in one process, or on two forked ranks: `port_sharded.py one|os_g|p_g_os`.

The last two are sharding's stages 2 and 3, which need `check --cpu-bridge`.
"""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from trainers.forked import fork_a_paddle_rank

level, rank, world = sys.argv[1], 0, 1
if level != "one":
    rank, world = fork_a_paddle_rank(), 2
    dist.init_parallel_env()
paddle.seed(world)
model = nn.Sequential(nn.Linear(6, 11), nn.LayerNorm(11), nn.Tanh(), nn.Linear(11, 3))
clip = nn.ClipGradByGlobalNorm(0.2)
optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters(), grad_clip=clip)
if level != "one":
    model, optimizer, _ = dist.sharding.group_sharded_parallel(
        model, optimizer, level, segment_size=16
    )
for step in range(20):
    rows = np.split(np.random.default_rng(step).standard_normal((8, 9), "float32"), world)[rank]
    x, y = (paddle.to_tensor(each.copy()) for each in (rows[:, :6], rows[:, 6:]))
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    optimizer.clear_grad()
