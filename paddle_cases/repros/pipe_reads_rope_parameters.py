"""LlamaForCausalLMPipe ignores a theta in rope_parameters, which is where Transformers 5 saves it.

Its rotary layer reads config.rope_theta, which is then 10000. ERNIE 4.5's Pipe has the same layer.

Seen on paddleformers 1.2.0 over a CPU bridge: sameloss run -k pipe_reads_rope_parameters
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 pipe_reads_rope_parameters.py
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
spellings = {"rope_theta": 5.0, "rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}
for key, value in spellings.items():
    what, setting = f"with {key}", {key: value}
    paddle.seed(0)
    whole = llama.LlamaForCausalLM(llama.LlamaConfig(**sizes, **setting))
    pipe = llama.LlamaForCausalLMPipe(llama.LlamaConfig(**sizes, **setting))
    pipe.set_state_dict(whole.state_dict())
    got = fleet.distributed_model(pipe).forward_backward_pipeline([(tokens, causal), tokens]).item()
    right = whole(tokens, labels=tokens, return_dict=True).loss.item()
    assert abs(got - right) < 1e-4, f"A pipeline's loss {what}: {got:.4f}, expected {right:.4f}."
