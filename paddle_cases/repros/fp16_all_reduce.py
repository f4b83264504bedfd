r"""Over gloo, all_reduce gives a wrong sum in fp16.

Seen on Paddle 3.3.1, on CPU. Run:
CUDA_VISIBLE_DEVICES=-1,-1 PADDLE_DISTRI_BACKEND=gloo python -m paddle.distributed.launch \
    --nproc_per_node 2 fp16_all_reduce.py
"""

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
for dtype in ("float32", "float16"):
    value = paddle.full([1], 1 + dist.get_rank(), dtype)
    dist.all_reduce(value)
    got = value.numpy().item()
    assert got == 3, f"Sum of 1 and 2 in {dtype}: {got}, expected 3."
