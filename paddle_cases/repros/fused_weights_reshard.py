"""A flex load into another number of TP ranks mixes up the fused gate and up, with no error.

The load needs an aoa_config, and paddleformers' Trainer gives none unless its user writes one.

Seen on paddleformers 1.2.0 over a CPU bridge: sameloss run -k fused_weights_reshard
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 fused_weights_reshard.py
"""

import tempfile

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddleformers.transformers.ernie4_5 import modeling as ernie

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"mp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
whole = ernie.Ernie4_5Model(ernie.Ernie4_5Config(**sizes))
whole.layers[0].mlp.up_gate_proj.weight.set_value(paddle.to_tensor([[1.0, 1.0, 2.0, 2.0]] * 8))
sizes |= {"tensor_model_parallel_size": 2, "tensor_parallel_rank": dist.get_rank()}
split = ernie.Ernie4_5Model(ernie.Ernie4_5Config(**sizes))
name = "layers.0.mlp.up_gate_proj.weight"
with tempfile.TemporaryDirectory() as own:
    folders = []
    dist.all_gather_object(folders, own)
    dist.save_state_dict(whole.sharded_state_dict(), folders[0])
    for aoa in ({"aoa_statements": [f"{name} -> {name}, fused_ffn"]}, None):
        dist.load_state_dict(split.sharded_state_dict(), folders[0], aoa_config=aoa)
        dist.barrier()
        got = split.state_dict()[name][0].tolist()
        assert got == [1, 2], f"A rank's gate and up with aoa_config={aoa}: {got}, expected [1, 2]."
