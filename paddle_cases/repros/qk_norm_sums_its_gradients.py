"""Under TP, each rank trains q_norm and k_norm on its own heads alone, so their copies drift apart.

That holds for Gemma 3 and Qwen3. paddleformers' Trainer sums them only with sequence_parallel.

Seen on paddleformers 1.2.0 over a CPU bridge: sameloss run -k qk_norm_sums_its_gradients
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 qk_norm_sums_its_gradients.py
"""

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddleformers.transformers.gemma3_text import modeling as gemma

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"mp_degree": 2, "mp_configs": {"need_broadcast_data": False}}
fleet.init(is_collective=True, strategy=strategy)

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
sizes |= {"tensor_model_parallel_size": 2, "tensor_parallel_rank": dist.get_rank()}
config = gemma.Gemma3TextConfig(tensor_parallel_output=False, **sizes)
model, tokens = gemma.Gemma3ForCausalLM(config), paddle.arange(1, 9)[None]
sgd = fleet.distributed_optimizer(paddle.optimizer.SGD(1.0, model.parameters()))
fleet.distributed_model(model)(tokens, labels=tokens, return_dict=True).loss.backward()
sgd.step()
for name in ("input_layernorm", "self_attn.q_norm"):
    copies = []
    dist.all_gather_object(copies, model.model.layers[0].state_dict()[f"{name}.weight"].tolist())
    assert copies[0] == copies[1], (
        f"Rank 1's {name} after a step: {copies[1]}, expected {copies[0]}."
    )
