"""Transformers' own `generate` on a sharded GPT-2 that has our seeded weights.

A rank cannot run the referee, so the tokens are compared with those of our own unsharded model.
The other cases of `test_generate` compare that model with the referee.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.device_mesh import init_device_mesh

from sameloss.common.generation import continuations
from sameloss.common.models import initial_weights
from sameloss.common.spec.recipe import Model, Recipe
from sameloss.suite.backend.context import RankContext
from sameloss.suite.scenarios.known import expect
from sameloss.torch_cases.backend.device import device_of
from sameloss.torch_cases.backend.training.model import Stage
from sameloss.torch_cases.backend.transformers_models import counterpart

RECIPE = Recipe(Model(layers=2, length=30, dropout=0.0))


def generate_and_save(context: RankContext, sharding: str) -> None:
    network = _sharded(context, sharding, RECIPE.seed)
    tokens = tokens_of(network, context.rank)
    dcp.save(dsd.get_model_state_dict(network), checkpoint_id=context.folder / "checkpoints")
    _judge(context, {"before the save": tokens, "after the save": tokens_of(network, context.rank)})


def load_and_generate(context: RankContext, sharding: str) -> None:
    network = _sharded(context, sharding, RECIPE.seed + 1)
    state = dsd.get_model_state_dict(network)
    dcp.load(state, checkpoint_id=context.folder / "checkpoints")
    dsd.set_model_state_dict(network, state)
    _judge(context, {"after the load": tokens_of(network, context.rank)})


def tokens_of(network: Any, prompt: int) -> list[list[int]]:
    """Continue a prompt. `generate` detects a sharded model, and keeps the ranks in step."""

    def generate(tokens: list[int], end: int | None) -> list[int]:
        # FSDP1 gathers the root's own parameters only in its `forward`, which `generate` bypasses.
        gathered = nullcontext()
        if isinstance(network, fsdp.FullyShardedDataParallel):
            gathered = network.summon_full_params(network, recurse=False, writeback=False)
        row = torch.tensor([tokens], device=network.device)
        with gathered:
            rows = network.generate(
                row,
                attention_mask=torch.ones_like(row),
                do_sample=False,
                max_length=RECIPE.model.length,
                eos_token_id=end,
                pad_token_id=end,
            )
        return list(rows[0].tolist())

    return continuations(generate, RECIPE, prompt)


def gpt2(seed: int) -> Any:
    """Build GPT-2 with spare positions, because a finished rank keeps running with the others."""
    weights, length = initial_weights(RECIPE.model, seed), RECIPE.model.length
    weights["position.weight"] = np.pad(weights["position.weight"], [(0, length), (0, 0)])
    return counterpart(replace(RECIPE.model, length=2 * length), weights)


def _sharded(context: RankContext, sharding: str, seed: int) -> Any:
    device = device_of(context)
    network = gpt2(seed).to(device)
    blocks = list(network.transformer.h)
    if sharding == "fsdp2":
        mesh = init_device_mesh(device.type, (context.layout.dp,))
        for module in (*blocks, network):
            fsdp.fully_shard(module, mesh=mesh)
        fsdp.register_fsdp_forward_method(network, "generate")
        return network
    policy = fsdp.wrap.ModuleWrapPolicy({type(blocks[0])})
    return fsdp.FullyShardedDataParallel(network, auto_wrap_policy=policy, device_id=device)


def _judge(context: RankContext, sharded: dict[str, list[list[int]]]) -> None:
    """Check the tokens. Call it after the last collective, or a failed rank hangs the other."""
    weights, device = initial_weights(RECIPE.model, RECIPE.seed), device_of(context)
    stage = Stage(RECIPE, range(RECIPE.model.layers)).to(device).eval()
    stage.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    ours = continuations(
        lambda tokens, end: stage.generate(tokens, end, bool), RECIPE, context.rank
    )
    full = [len(tokens) == RECIPE.model.length for tokens in ours]
    expect(f"Whether rank {context.rank} reaches the full length", full, [True, context.rank != 0])
    unsharded = tokens_of(gpt2(RECIPE.seed).to(device), context.rank)
    expect(f"Tokens of the unsharded GPT-2 on rank {context.rank}", unsharded, ours)
    for moment, tokens in sharded.items():
        expect(f"Tokens of the sharded GPT-2 on rank {context.rank}, {moment}", tokens, unsharded)
