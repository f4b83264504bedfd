"""Under TP, gpt-oss splits its attention sinks by head, but describes them as whole on each rank.

So every rank loads the first rank's sinks, and a checkpoint or an export has only those.

Seen on paddleformers 1.2.0 over a CPU bridge: sameloss run -k gpt_oss_describes_its_sinks
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 gpt_oss_describes_its_sinks.py
"""

import tempfile

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddleformers.transformers.gpt_oss import modeling as gpt_oss

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"mp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4, "num_local_experts": 4}
whole = gpt_oss.GptOssForCausalLM(gpt_oss.GptOssConfig(**sizes))
whole.model.layers[0].self_attn.sinks.set_value(paddle.to_tensor([1.0, 2.0]))
sizes |= {"tensor_model_parallel_size": 2, "tensor_parallel_rank": dist.get_rank()}
split, got = gpt_oss.GptOssForCausalLM(gpt_oss.GptOssConfig(**sizes)), []
with tempfile.TemporaryDirectory() as own:
    folders = []
    dist.all_gather_object(folders, own)
    dist.save_state_dict(whole.sharded_state_dict(), folders[0])
    dist.load_state_dict(split.sharded_state_dict(), folders[0])
    dist.all_gather_object(got, split.model.layers[0].self_attn.sinks.item())
assert got == [1, 2], f"The sinks by rank after a load with no error: {got}, expected [1.0, 2.0]."
