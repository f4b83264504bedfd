"""A background save does not copy a tensor that is on the host, and so saves a later value.

Adam keeps its powers of beta on the host, on a GPU too.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k background_save_takes_a_snapshot
By itself it needs 1 GPU. It has not run on a real GPU. Run:
python background_save_takes_a_snapshot.py
"""

import tempfile

import paddle
import paddle.distributed as dist
from paddle.distributed.flex_checkpoint.dcp.save_state_dict import clear_async_save_task_queue

if __name__ == "__main__":  # the writer is a new interpreter, which imports this file
    layer = paddle.nn.Linear(1, 1, bias_attr=False)
    adam = paddle.optimizer.Adam(beta1=0.5, parameters=layer.parameters())
    layer(paddle.ones([1, 1])).sum().backward()
    adam.step()
    (power,) = (each for name, each in adam.state_dict().items() if "beta1_pow" in name)
    with tempfile.TemporaryDirectory() as folder:
        dist.save_state_dict({"power": power}, folder, async_save=True)
        adam.step()  # long before the writer has started
        clear_async_save_task_queue()
        got = paddle.load(f"{folder}/0_0.distcp", return_numpy=True)["power"].item()
    what = "Adam's power of beta, saved before a step that halves it"
    assert got == 0.25, f"{what}: {got}, expected 0.25."
