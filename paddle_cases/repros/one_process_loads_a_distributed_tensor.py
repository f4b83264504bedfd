"""In a single process, a flex load that must reshard leaves distributed tensors as they were.

It copies into a slice of the tensor, which for a distributed one is no view. So an auto-parallel
model that several ranks saved keeps its random weights on one device, with no error.

Seen on Paddle 3.3.1, on CPU. Run: python one_process_loads_a_distributed_tensor.py
"""

import tempfile

import paddle
import paddle.distributed as dist

plain = paddle.zeros([2])
distributed = dist.shard_tensor(paddle.zeros([2]), dist.ProcessMesh([0]), [dist.Replicate()])
with tempfile.TemporaryDirectory() as folder:
    # Under this number, as after a save by several ranks, the load takes the path that reshards.
    dist.save_state_dict({"weight": paddle.to_tensor([1.0, 2.0])}, folder, unique_id=1)
    for kind, weight in (("plain", plain), ("distributed", distributed)):
        dist.load_state_dict({"weight": weight}, folder)
        got = weight.numpy().tolist()
        assert got == [1, 2], f"A {kind} tensor after a load with no error: {got}, expected [1, 2]."
