"""A tied model's flex checkpoint does not load into a pipeline: the first stage finds no moments.

They were saved under the first name in the alphabet, lm_head.weight, which that stage lacks.

Seen on paddleformers 1.2.0 over a CPU bridge: sameloss run -k tied_moments_load_into_a_pipeline
By itself it needs 2 GPUs. It has not run on a real GPU. Run:
python -m paddle.distributed.launch --devices 0,1 tied_moments_load_into_a_pipeline.py
"""

import tempfile

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddleformers.transformers.llama import modeling as llama

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"pp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 2, "num_hidden_layers": 2}
sizes |= {"num_attention_heads": 1, "tie_word_embeddings": True}
states = []
for kind in (llama.LlamaForCausalLM, llama.LlamaForCausalLMPipe):
    model = kind(llama.LlamaConfig(**sizes))
    adamw = paddle.optimizer.AdamW(parameters=model.parameters())
    paddle.add_n([each.sum() for each in model.parameters()]).backward()
    adamw.step()
    states.append(adamw.sharded_state_dict(model.sharded_state_dict()))
with tempfile.TemporaryDirectory() as own:
    folders = []
    dist.all_gather_object(folders, own)
    dist.save_state_dict(states[0], folders[0])
    dist.load_state_dict(states[1], folders[0])
    dist.barrier()
