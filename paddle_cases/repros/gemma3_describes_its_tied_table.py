"""Under TP, Gemma 3 keeps its tied table whole on each rank, but its head describes it as split.

The moments are saved under that description. So after a reshard to TP, rank 1 has zeros for them.

Seen on paddleformers 1.2.0 over a CPU bridge: sameloss run -k gemma3_describes_its_tied_table
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 gemma3_describes_its_tied_table.py
"""

import paddle.distributed as dist
from paddle.distributed import fleet
from paddleformers.transformers.gemma3_text import modeling as gemma

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"mp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
sizes |= {"tensor_model_parallel_size": 2, "tensor_parallel_rank": dist.get_rank()}
state = gemma.Gemma3ForCausalLM(gemma.Gemma3TextConfig(**sizes)).sharded_state_dict()
for name in ("model.embed_tokens.weight", "lm_head.weight"):
    got = state[name].global_shape[0]
    assert got == 16, f"Rows of {name} in a flex checkpoint: {got}, expected 16."
