"""PipelineLayer.save_state_dict raises under use_dualpipev, which sets no run_function.

Seen on Paddle 3.3.1 over a CPU bridge: sameloss run -k dualpipe_v_saves
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 dualpipe_v_saves.py
"""

import tempfile

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"pp_degree": 2, "pp_configs": {"use_dualpipev": True}}
fleet.init(is_collective=True, strategy=strategy)

linear = LayerDesc(paddle.nn.Linear, 1, 1, bias_attr=False)
saved, loaded = (PipelineLayer([linear] * 4, num_stages=2, use_dualpipev=True) for _ in range(2))
right = [2.0 + fleet.worker_index(), 5.0 - fleet.worker_index()]
for weight, value in zip(saved.parameters(), right, strict=True):
    weight.set_value(paddle.full([1, 1], value))
with tempfile.TemporaryDirectory() as folder:  # each rank reads only the files that it wrote
    saved.save_state_dict(folder)
    loaded.set_state_dir(folder)
got = [weight.item() for weight in loaded.parameters()]
assert got == right, f"Weights after a save and a load: {got}, expected {right}."
