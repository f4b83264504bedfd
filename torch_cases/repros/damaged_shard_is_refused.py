"""dcp.load takes wrong values from a shard in which 64 bytes are zeroed. It should raise.

Seen on Torch 2.13.0, on CPU. Run:
python damaged_shard_is_refused.py
"""

import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
saved = torch.arange(1.0, 65.0)


def wrong_values(folder):
    state = {"weight": torch.zeros(64, device=device)}
    dcp.load(state, checkpoint_id=folder)
    return int((state["weight"].cpu() != saved).sum())


with tempfile.TemporaryDirectory() as folder:
    dcp.save({"weight": saved}, checkpoint_id=folder)
    wrong = wrong_values(folder)
    assert wrong == 0, f"Wrong values loaded from a whole shard: {wrong}, expected 0."
    (shard,) = Path(folder).glob("*.distcp")
    content, values = shard.read_bytes(), saved[:16].numpy().tobytes()
    places = content.count(values)
    assert places == 1, f"Places in the shard that hold the values: {places}, expected 1."
    shard.write_bytes(content.replace(values, bytes(64)))
    try:
        wrong = wrong_values(folder)
    except (Exception, dcp.CheckpointException) as refusal:
        print("Refused, which is right:", refusal)
assert wrong == 0, f"Wrong values loaded from a damaged shard, with no error: {wrong}, expected 0."
