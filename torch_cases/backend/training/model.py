"""The tiny transformer. Its parameter names are the canonical ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from sameloss.common.arrays import Array
from sameloss.common.generation import greedy
from sameloss.common.models import family_of
from sameloss.common.models.decoder import LORA_SCALE, MASKED
from sameloss.common.spec.recipe import Recipe
from sameloss.common.state.wrappers import plain_name
from sameloss.torch_cases.backend.training.families.decoder import layers_for
from sameloss.torch_cases.backend.training.tensor_parallel import Peers, whole

ALONE = Peers()


class Block(nn.Module):
    """A transformer block. Under tensor parallelism it computes only this rank's key heads."""

    # Context parallelism takes over the fused attention, which has no bias but the causal mask.
    fused_attention = False

    def __init__(self, recipe: Recipe, peers: Peers) -> None:
        super().__init__()
        self.model, self.recompute, self.peers = recipe.model, recipe.recompute, peers
        self.family, reference = layers_for(self.model), family_of(self.model)
        self.attention_norm, self.mlp_norm = self.family.norm(), self.family.norm()
        for name, layer in reference.linear_layers().items():
            self.add_module(name, nn.Linear(layer.inputs, layer.outputs, layer.biased))
        self.moe: Any = self.family.experts()
        self.routes: list[Tensor] = []  # of each forward pass, but not of its recomputation
        self.score_bias = torch.tensor(reference.attention_bias()).chunk(peers.size)[peers.rank]

    def forward(self, x: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        if self.recompute and self.training:
            x = checkpoint(self._residuals, x, positions, mask, use_reentrant=False)
        else:
            x = self._residuals(x, positions, mask)
        if self.moe:
            self.routes.append(self.moe.last_routes)
        return x

    def _residuals(self, x: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        rate = self.model.dropout * self.training
        attended = self._attention(self.attention_norm(x), positions, mask)
        x = x + self.peers.dropout(attended, rate)
        normed = self.mlp_norm(x)
        mixed = self.family.mlp(self, normed)
        if self.moe:  # tensor parallelism splits only the shared expert
            mixed = mixed + self.peers.scatter(self.moe(whole(normed)))
        return x + self.peers.dropout(mixed, rate)

    def _attention(self, x: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        model, fused = self.model, self.qkv(x)
        if model.lora:
            fused = fused + LORA_SCALE * self.lora_b(self.lora_a(x))
        fused = fused.unflatten(2, (-1, model.queries_per_key + 2, model.head_size))
        query, key, value = fused.permute(0, 2, 3, 1, 4).split([model.queries_per_key, 1, 1], 2)
        query, key = self.family.rotate(query, positions), self.family.rotate(key, positions)
        if self.fused_attention:
            heads = (
                each.expand_as(query).flatten(1, 2).contiguous() for each in (query, key, value)
            )
            mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        else:
            scores = query @ key.transpose(-1, -2) * model.head_size**-0.5
            mixed = ((scores + self._bias(scores, mask)).softmax(-1) @ value).flatten(1, 2)
        if model.attention_dropout:
            mixed = self.peers.dropout(mixed, model.dropout * self.training, split_axis=1)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _bias(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        length = scores.shape[-1]
        bias = self.score_bias[..., :length, :length].to(scores)
        if mask is None:
            return bias
        hidden_keys = (1 - mask).to(bias).reshape(len(mask), 1, 1, -1, length)
        return bias + MASKED * (hidden_keys * (1 - torch.eye(length).to(bias)))


class Stage(nn.Module):
    """A pipeline stage, or the whole model. The first and last stages each hold a tied table."""

    def __init__(self, recipe: Recipe, layers: range, peers: Peers = ALONE) -> None:
        super().__init__()
        model = self.model = recipe.model
        self.family, self.peers, self.loss_parallel = layers_for(model), peers, recipe.loss_parallel
        self.is_first, self.is_last = layers.start == 0, layers.stop == model.layers
        if self.is_first or (self.is_last and model.tied):
            self.embed = nn.Embedding(model.vocabulary, model.hidden)
        for name, layer in self.family.opening_layers().items() if self.is_first else ():
            self.add_module(name, layer)
        self.blocks = nn.ModuleDict({str(n): Block(recipe, peers) for n in layers})
        if self.is_last:
            self.final_norm = self.family.norm()
        if self.is_last and not model.tied:
            self.head = nn.Embedding(model.vocabulary, model.hidden)

    def forward(
        self, x: Tensor, positions: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        if positions is None:
            length = x.shape[1] if self.is_first else self.model.length
            positions = torch.arange(length, device=x.device)[None]
        if self.is_first:
            x = self.family.opening(self, self.embed(x), positions)
            x = self.peers.scatter(functional.dropout(x, self.model.dropout, self.training))
        for block in self.blocks.values():
            x = block(x, positions, mask)
        return self._logits(self.final_norm(x)) if self.is_last else x

    def generate(
        self, prompt: list[int], end: int | None, anyone: Callable[[bool], bool]
    ) -> list[int]:
        device = self.embed.weight.device

        def next_logits(tokens: list[int]) -> Array:
            logits = self.forward(torch.tensor([tokens], device=device))
            last: Array = logits[0, -1].float().numpy(force=True)
            return last

        return greedy(next_logits, prompt, self.model.length, end, anyone)

    def _logits(self, x: Tensor) -> Tensor:
        table = (self.embed if self.model.tied else self.head).weight
        if not self.peers.mesh:
            return functional.linear(x, table)
        logits = functional.linear(self.peers.replicated(x), table)
        return logits if self.loss_parallel and self.training else logits.full_tensor()


def cross_entropy(logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    wide = logits.flatten(0, 1).float()
    return functional.cross_entropy(wide, labels.flatten(), reduction=reduction)


def parameters_of(stage: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): parameter for name, parameter in stage.named_parameters()}


def blocks_of(stage: nn.Module) -> dict[str, Block]:
    return {plain_name(n): each for n, each in stage.named_modules() if isinstance(each, Block)}
