"""With eager attention and no mask, a Pipe class lets each token attend to later ones.

The plain model makes a causal mask. A pipeline needs attn_mask_startend_row_indices for that.

Seen on paddleformers 1.2.0 over a CPU bridge: sameloss run -k pipe_attention_is_causal
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 pipe_attention_is_causal.py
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
for what, inputs in {"with row indices": (tokens, causal), "with no mask": tokens}.items():
    paddle.seed(0)
    whole = llama.LlamaForCausalLM(llama.LlamaConfig(**sizes))
    pipe = llama.LlamaForCausalLMPipe(llama.LlamaConfig(**sizes))
    pipe.set_state_dict(whole.state_dict())
    got = fleet.distributed_model(pipe).forward_backward_pipeline([inputs, tokens]).item()
    right = whole(tokens, labels=tokens, return_dict=True).loss.item()
    assert abs(got - right) < 1e-4, f"A pipeline's loss {what}: {got:.4f}, expected {right:.4f}."
