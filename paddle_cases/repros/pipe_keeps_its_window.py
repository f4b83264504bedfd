"""A Pipe class ignores sliding_window, as Phi-3, Gemma 3 and gpt-oss have it.

Each layer gets the same mask. The class logs that it has no windows, and then trains without them.

Seen on paddleformers 1.2.0 over a CPU bridge: sameloss run -k pipe_keeps_its_window
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 pipe_keeps_its_window.py
"""

import paddle
from paddle.distributed import fleet
from paddleformers.transformers.phi3 import modeling as phi3

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"pp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 2}
sizes |= {"num_attention_heads": 1, "initializer_range": 1.0, "fuse_rms_norm": False}
tokens, causal = paddle.arange(1, 9)[None], paddle.full([1, 1, 8, 1], 8, "int32")
for what, setting in {"by default": {}, "with a window": {"sliding_window": 2}}.items():
    paddle.seed(0)
    whole = phi3.Phi3ForCausalLM(phi3.Phi3Config(**sizes, **setting))
    pipe = phi3.Phi3ForCausalLMPipe(phi3.Phi3Config(**sizes, **setting))
    pipe.set_state_dict(whole.state_dict())
    got = fleet.distributed_model(pipe).forward_backward_pipeline([(tokens, causal), tokens]).item()
    right = whole(tokens, labels=tokens, return_dict=True).loss.item()
    assert abs(got - right) < 1e-4, f"A pipeline's loss {what}: {got:.4f}, expected {right:.4f}."
