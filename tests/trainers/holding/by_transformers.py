"""Transformers' own parallelism, in a model whose experts have gate and up in one tensor."""

from functools import partial

import torch
import torch.distributed as dist
from trainers.holding import watching
from trainers.holding.small import adam
from trainers.holding.watching import FOLDER, STEPS
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.distributed import DistributedConfig

CONFIG = Qwen3MoeConfig(
    vocab_size=22,
    hidden_size=16,
    intermediate_size=12,
    moe_intermediate_size=8,
    num_hidden_layers=2,
    mlp_only_layers=[0],
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=4,
    num_experts_per_tok=2,
    initializer_range=0.2,
)


def train(**sizes):
    if not sizes:
        Qwen3MoeForCausalLM(CONFIG).save_pretrained(FOLDER / "start")
    options = {"distributed_config": DistributedConfig(**sizes)} if sizes else {}
    model = Qwen3MoeForCausalLM.from_pretrained(FOLDER / "start", **options).train()
    optimizer = adam(model.parameters())
    for step in STEPS:
        texts = torch.randint(22, (4, 9), generator=torch.Generator().manual_seed(step))
        own = texts.chunk(sizes.get("fsdp_size", 1))[dist.get_rank() // sizes.get("tp_size", 1)]
        model(input_ids=own, labels=own).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


LAYOUTS = {
    "alone": (1, train),
    "tp": (2, partial(train, tp_size=2)),
    "tp-fsdp2": (4, partial(train, tp_size=2, fsdp_size=2)),
    "experts": (2, partial(train, tp_size=2, ep_size=2)),
}
watching.run(LAYOUTS)
