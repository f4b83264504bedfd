"""Transformers' Llama under its own tensor parallelism with `tp`, and else under its FSDP2."""

import tempfile

import torch
from trainers.resharding import job
from trainers.resharding.job import RANKS, WORDS
from trainers.resharding.model import adam
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig

CONFIG = LlamaConfig(
    vocab_size=job.VOCABULARY + 1,
    hidden_size=16,
    intermediate_size=12,
    num_hidden_layers=1,
    num_attention_heads=4,
    num_key_value_heads=2,
)

with job.forked_ranks():
    sizes = {"tp_size" if "tp" in WORDS else "fsdp_size": RANKS}
    with tempfile.TemporaryDirectory() as start:  # only a load spreads a model over the ranks
        model = LlamaForCausalLM(CONFIG)
        CONFIG.to_json_file(f"{start}/config.json")
        torch.save(model.state_dict(), f"{start}/pytorch_model.bin")
        options = {"distributed_config": DistributedConfig(**sizes)}
        model = LlamaForCausalLM.from_pretrained(start, **options).train()
    optimizer = adam(model.parameters())
    checkpoint = job.Checkpoint(model, optimizer)
    if job.saved_step():
        checkpoint.load()
        job.lose_moments(optimizer, model.model.norm.weight)
    for step in job.steps(checkpoint.save):
        texts = job.texts(step, "tp" not in WORDS)
        model(input_ids=texts, labels=texts).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
