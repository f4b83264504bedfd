"""If a background save cannot write its shard, the wait for it only logs that, and returns.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k failed_background_save_raises
By itself it needs 1 GPU. It has not run on a real GPU. Run:
python failed_background_save_raises.py
"""

import os
import tempfile

import paddle
import paddle.distributed as dist
from paddle.distributed.flex_checkpoint.dcp.save_state_dict import clear_async_save_task_queue


def raises(background):
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(f"{folder}/0_0.distcp")  # so the shard cannot be written
        try:
            state = {"weight": paddle.ones([1])}
            dist.save_state_dict(state, folder, unique_id=0, async_save=background)
            clear_async_save_task_queue()
        except (OSError, RuntimeError, ValueError):
            return True
    return False


if __name__ == "__main__":  # the writer is a new interpreter, which imports this file
    for background, what in ((False, "A save"), (True, "A background save")):
        got = raises(background)
        assert got, f"{what} that cannot write its shard raises: {got}, expected True."
