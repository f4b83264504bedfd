"""LlamaForCausalLMPipe ignores rope_scaling, as Llama 3.1 has it. The plain model applies it.

Llama's and ERNIE 4.5's Pipe classes name no _rotary_emb_cls, and the default has no scaling.

Seen on paddleformers 1.2.0 over a CPU bridge: sameloss run -k pipe_scales_its_rope
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 pipe_scales_its_rope.py
"""

import paddle
from paddle.distributed import fleet
from paddleformers.transformers.llama import modeling as llama

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"pp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 2}
sizes |= {"num_attention_heads": 1, "initializer_range": 1.0, "fuse_rms_norm": False}
tokens, causal = paddle.arange(1, 9)[None], paddle.full([1, 1, 8, 1], 8, "int32")
llama3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8}
llama3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
for what, setting in {"by default": {}, "with scaling": {"rope_scaling": llama3}}.items():
    paddle.seed(0)
    whole = llama.LlamaForCausalLM(llama.LlamaConfig(**sizes, **setting))
    pipe = llama.LlamaForCausalLMPipe(llama.LlamaConfig(**sizes, **setting))
    pipe.set_state_dict(whole.state_dict())
    got = fleet.distributed_model(pipe).forward_backward_pipeline([(tokens, causal), tokens]).item()
    right = whole(tokens, labels=tokens, return_dict=True).loss.item()
    assert abs(got - right) < 1e-4, f"A pipeline's loss {what}: {got:.4f}, expected {right:.4f}."
