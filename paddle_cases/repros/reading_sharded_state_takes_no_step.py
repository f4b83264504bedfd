r"""state_dict of a fresh shard_optimizer takes a step to make its state, which decays the weights.

Seen on Paddle 3.3.1, on CPU. Run:
CUDA_VISIBLE_DEVICES=-1,-1 PADDLE_DISTRI_BACKEND=gloo python -m paddle.distributed.launch \
    --nproc_per_node 2 reading_sharded_state_takes_no_step.py
"""

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
layer = paddle.nn.Linear(2, 1, paddle.nn.initializer.Constant(1.0), bias_attr=False)
layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Replicate()])
adamw = paddle.optimizer.AdamW(0.5, parameters=layer.parameters(), weight_decay=0.1)
for what, optimizer in (("AdamW", adamw), ("shard_optimizer", dist.shard_optimizer(adamw))):
    optimizer.state_dict()
    got = [round(value, 4) for value in layer.weight.numpy().flatten().tolist()]
    assert got == [1, 1], f"Weights after the state_dict of {what}: {got}, expected [1, 1]."
