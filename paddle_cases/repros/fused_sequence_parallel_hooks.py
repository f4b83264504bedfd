r"""register_sequence_parallel_allreduce_hooks with fusion on makes the backward pass raise.

Seen on Paddle 3.3.1, on CPU. Run:
CUDA_VISIBLE_DEVICES=-1,-1 PADDLE_DISTRI_BACKEND=gloo python -m paddle.distributed.launch \
    --nproc_per_node 2 fused_sequence_parallel_hooks.py
"""

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import sequence_parallel_utils

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"mp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

for fused in (False, True):
    layer = paddle.nn.Linear(1, 1, bias_attr=False)
    sequence_parallel_utils.mark_as_sequence_parallel_parameter(layer.weight)
    sequence_parallel_utils.register_sequence_parallel_allreduce_hooks(layer, 1, fused)
    try:
        layer(paddle.full([1, 1], 1.0 + fleet.worker_index())).sum().backward()
    except SystemError as error:  # which is how Paddle passes on what a hook raises
        raise error.__cause__ or error from None
    got = layer.weight.grad.item()
    assert got == 3, f"Sum of gradients 1 and 2, with fusion {fused}: {got}, expected 3."
