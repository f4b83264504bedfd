"""A tiny Llama or ERNIE 4.5, in Transformers and in paddleformers, on the same batches. See --help.

paddleformers' layouts fork their second rank, and need `check --cpu-bridge`.
"""

import argparse

import numpy as np
from trainers.forked import fork_a_paddle_rank

parser = argparse.ArgumentParser()
parser.add_argument("layout", choices=["transformers", "paddleformers", "tp", "pp"])
parser.add_argument("family", choices=["Llama", "Ernie4_5"])
parser.add_argument("--theta", type=float, default=10000.0)
options = parser.parse_args()
VOCABULARY, BATCH, LENGTH, RATE, DECAY = 64, 4, 12, 1e-3, 0.1
SETTINGS = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "use_cache": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": options.theta},
}


def batches():
    for step in range(1, 20):
        rows = np.random.default_rng(step).integers(VOCABULARY, size=(BATCH, LENGTH + 1))
        yield rows[:, :-1].copy(), rows[:, 1:].copy()


def in_transformers():
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, f"{options.family}ForCausalLM")
    model = kind(kind.config_class(**SETTINGS)).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY)
    for tokens, labels in batches():
        logits = model(input_ids=torch.tensor(tokens)).logits.flatten(0, 1)
        torch.nn.functional.cross_entropy(logits, torch.tensor(labels).flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()


def in_paddleformers():
    import paddle
    from paddle.distributed import fleet
    from paddleformers import transformers

    tp, pp = (2 if options.layout == each else 1 for each in ("tp", "pp"))
    kind = getattr(transformers, f"{options.family}ForCausalLM{'Pipe' if pp > 1 else ''}")
    config = kind.config_class(**SETTINGS)
    config.fuse_rms_norm = config.fuse_swiglu = config.tensor_parallel_output = False
    if tp * pp > 1:
        rank = fork_a_paddle_rank()
        config.tensor_model_parallel_size, config.tensor_parallel_rank = tp, rank % tp
        config.pipeline_model_parallel_size = pp
        config.pp_seg_method = "layer:DecoderLayer|EmptyLayer"
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": tp, "pp_degree": pp}
        strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": BATCH // 2}
        fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    paddle.seed(0)
    model = kind(config)
    model.train()
    clip = paddle.nn.ClipGradByGlobalNorm(0.5)
    optimizer = paddle.optimizer.AdamW(
        RATE, parameters=model.parameters(), weight_decay=DECAY, grad_clip=clip
    )
    if tp * pp > 1:
        model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
    for tokens, labels in (map(paddle.to_tensor, each) for each in batches()):
        if pp > 1:  # without this mask, a Pipe class attends to later tokens
            causal = paddle.full([BATCH, 1, LENGTH, 1], LENGTH, "int32")
            model.train_batch([(tokens, causal), labels], optimizer)
            continue
        paddle.nn.functional.cross_entropy(model(input_ids=tokens)[0], labels).backward()
        optimizer.step()
        optimizer.clear_grad()


in_transformers() if options.layout == "transformers" else in_paddleformers()
