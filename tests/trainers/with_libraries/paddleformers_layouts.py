"""paddleformers' models in layouts such as `llama tp2 pp2`. The library cuts their weights itself.

Llama ties its table, ERNIE 4.5 fuses its gate and up, and Phi-3 also has Q, K and V in three runs.
"""

import shutil

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from trainers.fleet_ranks import as_paddle_has_it, serve, size, words

# isort: split
from paddleformers.transformers.ernie4_5 import modeling as ernie
from paddleformers.transformers.llama import modeling as llama
from paddleformers.transformers.phi3 import modeling as phi3

FAMILIES = {
    "llama": (llama.LlamaForCausalLM, llama.LlamaForCausalLMPipe),
    "ernie4_5": (ernie.Ernie4_5ForCausalLM, ernie.Ernie4_5ForCausalLMPipe),
    "phi3": (phi3.Phi3ForCausalLM, None),
}


def configuration(kind):
    config = kind.config_class(
        vocab_size=16,
        hidden_size=16,
        intermediate_size=12,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4 if words[0] == "phi3" else 2,
        head_dim=4,
        initializer_range=0.2,
        tie_word_embeddings=words[0] == "llama",
        pad_token_id=None,
        eos_token_id=1,
    )
    config.pp_seg_method = "layer:DecoderLayer|EmptyLayer"
    config.tensor_model_parallel_size = size("tp")
    config.tensor_parallel_rank = dist.get_rank() % size("tp")
    config.pipeline_model_parallel_size = size("pp")
    return config


def train(folder, listener):
    kind, source = FAMILIES[words[0]][size("pp") > 1], folder.parents[1] / words[0]
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": size("tp"), "pp_degree": size("pp")}
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 2}
    fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    if "reference" in words:
        paddle.seed(0)
        kind(configuration(kind)).save_pretrained(str(source))
    if dist.get_rank() == 0:  # a load writes into the folder that it reads
        shutil.copytree(source, folder / "source")
    if dist.get_world_size() > 1:
        dist.barrier()
    model = kind.from_pretrained(
        str(folder / "source"), config=configuration(kind), dtype="float32"
    )
    model.train()
    optimizer = paddle.optimizer.AdamW(1e-2, epsilon=1e-3, parameters=model.parameters())
    if "reference" not in words:
        model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
    for step in (1, 2):
        tokens, labels = map(
            paddle.to_tensor, np.random.default_rng(step).integers(16, size=(2, 4, 6))
        )
        if size("pp") > 1:  # without this mask, a Pipe class attends to later tokens
            model.train_batch([(tokens, paddle.full([4, 1, 6, 1], 6, "int32")), labels], optimizer)
            continue
        loss = model(input_ids=tokens, labels=labels, return_dict=True).loss
        (loss[0] if isinstance(loss, tuple) else loss).backward()
        if "reference" in words:
            listener.updates.append(as_paddle_has_it(model, optimizer))
        optimizer.step()
        optimizer.clear_grad()


if __name__ == "__main__":
    serve(train)
