"""Under stage 3, a flex load loses a weight's moments if one rank's slice of it is empty.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k stage3_restores_a_small_parameter
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 stage3_restores_a_small_parameter.py
"""

import tempfile

import paddle
import paddle.distributed as dist
from paddle.distributed.sharding import group_sharded_parallel


def job(size, steps):
    layer = paddle.nn.Linear(1, size, bias_attr=False)
    adamw = paddle.optimizer.AdamW(parameters=layer.parameters())
    model, adamw, _ = group_sharded_parallel(layer, adamw, "p_g_os", segment_size=0)
    for _ in range(steps):
        model(paddle.ones([1, 1])).sum().backward()
        adamw.step()
        adamw.clear_grad()
    model.init_slice_param()
    return adamw, adamw.sharded_state_dict(layer.sharded_state_dict())


dist.fleet.init(is_collective=True)
for size in (128, 32):  # slices are padded to 256 bytes, so rank 1 holds none of 32 elements
    with tempfile.TemporaryDirectory() as own:
        dist.all_gather_object(folders := [], own)
        dist.save_state_dict(job(size, 2)[1], folders[0])
        adamw, state = job(size, 1)
        dist.load_state_dict(state, folders[0])
        (moment,) = (value for key, value in adamw.state_dict().items() if "moment1" in key)
        dist.all_gather_object(firsts := [], round(moment[0].item(), 4))
    what = f"A loaded moment of a weight of {size} elements, with no error"
    assert firsts[0] == 0.19, f"{what}: {firsts[0]}, expected 0.19."
