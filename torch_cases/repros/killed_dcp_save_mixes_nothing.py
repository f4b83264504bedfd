"""If dcp.save is killed while it replaces a checkpoint, a load mixes old and new values.

Seen on Torch 2.13.0, on CPU. Run:
python killed_dcp_save_mixes_nothing.py
"""

import os
import signal
import sys
import tempfile

import torch
import torch.distributed.checkpoint as dcp


def save(folder, value):
    # A file for each tensor, as a job has one for each rank. A fork may not use a GPU's streams.
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=False, per_thread_copy_ahead=0)
    dcp.save({key: torch.tensor(value) for key in "ab"}, storage_writer=writer, no_dist=True)


def die_at_the_second_shard(event, arguments):
    if event == "open" and str(arguments[0]).endswith("_1.distcp"):
        os.kill(os.getpid(), signal.SIGKILL)


with tempfile.TemporaryDirectory() as folder:
    save(folder, 1.0)
    if os.fork() == 0:
        try:
            sys.addaudithook(die_at_the_second_shard)
            save(folder, 2.0)
        finally:
            os._exit(1)
    assert os.wait()[1] == signal.SIGKILL, "The second save was not killed."
    state = {key: torch.tensor(0.0) for key in "ab"}
    try:
        dcp.load(state, checkpoint_id=folder, no_dist=True)
    except (Exception, dcp.CheckpointException) as refusal:
        print("Refused, which is right too:", refusal)
    else:
        got = [each.item() for each in state.values()]
        assert got == [1, 1], f"Values after a killed save, with no error: {got}, expected [1, 1]."
