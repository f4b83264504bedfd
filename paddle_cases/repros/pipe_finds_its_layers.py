"""Ernie4_5ForCausalLMPipe cannot be built with the default pp_seg_method of its configuration.

That names Ernie4_5DecoderLayer, but the pipeline calls its layers DecoderLayerPipe.

Seen on paddleformers 1.2.0 over a CPU bridge: sameloss run -k pipe_finds_its_layers
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 pipe_finds_its_layers.py
"""

from paddle.distributed import fleet
from paddleformers.transformers.ernie4_5 import modeling as ernie

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"pp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 2}
sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
for setting in ({"pp_seg_method": "layer:DecoderLayer"}, {}):
    ernie.Ernie4_5ForCausalLMPipe(ernie.Ernie4_5Config(**sizes, **setting))
