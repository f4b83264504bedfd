"""Trains Transformers' Llama under FSDP2. See docs/sharded-handover.md."""

import os

import llama
import shared
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM


def build(seed=0):
    torch.manual_seed(seed)
    return LlamaForCausalLM(LlamaConfig(**llama.CONFIG))


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters(), llama.RATE, weight_decay=llama.DECAY)


def build_sharded(seed):
    model = build(seed)
    for each in (*model.model.layers, model):
        fully_shard(each)
    return model, optimizer_of(model)


def update(model, optimizer, step):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    inputs, labels = (
        torch.tensor(each, device=model.device).chunk(ranks)[rank] for each in llama.tokens(step)
    )
    logits = model(input_ids=inputs).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    mean = loss.detach() / ranks
    if ranks > 1:
        dist.all_reduce(mean)
    return mean.item()


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    shared.main(build_sharded, update, prints=dist.get_rank() == 0)
    dist.destroy_process_group()
