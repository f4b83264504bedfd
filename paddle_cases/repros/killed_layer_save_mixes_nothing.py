"""If a PipelineLayer's save is killed while it replaces another, a load mixes old and new layers.

Seen on Paddle 3.3.1, on CPU. Run:
python killed_layer_save_mixes_nothing.py
"""

import os
import signal
import sys
import tempfile

import paddle
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer


def two_layers(value):
    start = paddle.nn.initializer.Constant(value)
    return PipelineLayer([LayerDesc(paddle.nn.Linear, 1, 1, start, False)] * 2, num_stages=1)


def die_at_the_second_file(event, arguments):
    if event == "open" and "layer_01" in str(arguments[0]):
        os.kill(os.getpid(), signal.SIGKILL)


paddle.set_device("cpu")  # a fork may not use a device
paddle.distributed.ParallelEnv._device_id = 0  # PipelineLayer reads it, and a CPU build sets none
old, new, loaded = two_layers(1.0), two_layers(2.0), two_layers(0.0)
with tempfile.TemporaryDirectory() as folder:
    old.save_state_dict(folder)
    if os.fork() == 0:
        try:
            sys.addaudithook(die_at_the_second_file)
            new.save_state_dict(folder)
        finally:
            os._exit(1)
    assert os.wait()[1] == signal.SIGKILL, "The second save was not killed."
    try:
        loaded.set_state_dir(folder)
    except Exception as refusal:
        print("Refused, which is right too:", refusal)
    else:
        got = [weight.item() for weight in loaded.parameters()]
        assert got == [1, 1], f"Values after a killed save, with no error: {got}, expected [1, 1]."
