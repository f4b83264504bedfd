"""Under TP, Phi-3's save_pretrained writes gate_up_proj in the ranks' order, with no error.

Each rank holds its half of the gate and then of up. The file should have the whole gate first.

Seen on paddleformers 1.2.0 over a CPU bridge: sameloss run -k phi3_exports_a_split_mlp
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 phi3_exports_a_split_mlp.py
"""

import tempfile
from pathlib import Path

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddleformers.transformers.phi3 import modeling as phi3
from safetensors.numpy import load_file

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"mp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 2}
sizes |= {"tensor_model_parallel_size": 2, "tensor_parallel_rank": dist.get_rank()}
model = phi3.Phi3ForCausalLM(phi3.Phi3Config(**sizes))
model.model.layers[0].mlp.gate_up_proj.weight.set_value(paddle.to_tensor([[1.0, 2.0]] * 8))
with tempfile.TemporaryDirectory() as own:
    folders = []
    dist.all_gather_object(folders, own)
    model.save_pretrained(folders[0], is_main_process=dist.get_rank() == 0)
    dist.barrier()
    files = [load_file(path) for path in Path(folders[0]).glob("*.safetensors")]
    dist.barrier()
name = "model.layers.0.mlp.gate_up_proj.weight"
got = next(file[name] for file in files if name in file)[:, 0].tolist()
assert got == [1, 1, 2, 2], f"An exported gate of 1 and up of 2: {got}, expected [1, 1, 2, 2]."
