"""Under TP without sequence_parallel, DeepSeek-V3 reshapes a rank's heads as if it had them all.

Its import needs PaddleFleet, for which its case has a stand-in.
Seen on paddleformers 1.2.0 over a CPU bridge: sameloss run -k deepseek_splits_its_heads
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 deepseek_splits_its_heads.py
"""

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddleformers.transformers.deepseek_v3 import modeling as deepseek

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"mp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 2, "q_lora_rank": 4, "kv_lora_rank": 4, "fuse_rms_norm": False}
sizes |= {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}
for ranks in (1, 2):
    split = {"tensor_model_parallel_size": ranks, "tensor_parallel_rank": dist.get_rank() % ranks}
    deepseek.DeepseekV3Model(deepseek.DeepseekV3Config(**sizes, **split))(paddle.arange(4)[None])
