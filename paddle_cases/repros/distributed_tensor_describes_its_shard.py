"""sharded_state_dict puts each shard of a distributed tensor at offset 0, so a save keeps one.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k distributed_tensor_describes_its_shard
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 distributed_tensor_describes_its_shard.py
"""

import tempfile

import paddle
import paddle.distributed as dist


def split_layer(values):
    layer = paddle.nn.Linear(2, 1, bias_attr=False)
    layer.weight.set_value(paddle.to_tensor(values).unsqueeze(1))
    mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(0)])
    return layer


dist.init_parallel_env()
for method in ("state_dict", "sharded_state_dict"):
    saved, loaded = split_layer([1.0, 2.0]), split_layer([0.0, 0.0])
    with tempfile.TemporaryDirectory() as own:
        folders = []
        dist.all_gather_object(folders, own)
        dist.save_state_dict(getattr(saved, method)(), folders[0])
        dist.load_state_dict(getattr(loaded, method)(), folders[0])
        got = loaded.weight.numpy().flatten().tolist()  # this waits for both ranks
    what = f"Weights that went through {method}, with no error"
    assert got == [1, 2], f"{what}: {got}, expected [1, 2]."
