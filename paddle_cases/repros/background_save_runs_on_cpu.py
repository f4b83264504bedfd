"""save_state_dict(async_save=True) raises on a CPU, where it tries to synchronize a device.

Seen on Paddle 3.3.1, on CPU. Run:
python background_save_runs_on_cpu.py
"""

import tempfile

import paddle
import paddle.distributed as dist
from paddle.distributed.flex_checkpoint.dcp.save_state_dict import clear_async_save_task_queue

if __name__ == "__main__":  # the writer is a new interpreter, which imports this file
    for background in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            dist.save_state_dict({"weight": paddle.ones([1])}, folder, async_save=background)
            clear_async_save_task_queue()
            got = paddle.load(f"{folder}/0_0.distcp", return_numpy=True)["weight"].item()
        assert got == 1, f"A weight saved with async_save={background}: {got}, expected 1."
