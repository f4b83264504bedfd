"""The tiny transformer. Its parameter names are the canonical ones."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from sameloss.common.arrays import Array
from sameloss.common.generation import greedy
from sameloss.common.models import family_of
from sameloss.common.models.decoder import MASKED
from sameloss.common.spec.recipe import Recipe
from sameloss.torch_cases.backend.families.decoder import layers_for


class Block(nn.Module):
    """A transformer block. Under tensor parallelism it computes only this rank's key heads."""

    def __init__(self, recipe: Recipe, tp_rank: int, tp: int) -> None:
        super().__init__()
        self.model, self.recompute = recipe.model, recipe.recompute
        self.family, reference = layers_for(self.model), family_of(self.model)
        self.attention_norm, self.mlp_norm = self.family.norm(), self.family.norm()
        for name, layer in reference.linear_layers().items():
            self.add_module(name, nn.Linear(layer.inputs, layer.outputs, layer.biased))
        self.score_bias = torch.tensor(reference.attention_bias()).chunk(tp)[tp_rank]

    def forward(self, x: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        if self.recompute and self.training:
            return checkpoint(self._residuals, x, positions, mask, use_reentrant=False)
        return self._residuals(x, positions, mask)

    def _residuals(self, x: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        attended = self._attention(self.attention_norm(x), positions, mask)
        x = x + functional.dropout(attended, self.model.dropout, self.training)
        return x + functional.dropout(
            self.family.mlp(self, self.mlp_norm(x)), self.model.dropout, self.training
        )

    def _attention(self, x: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        model, (rows, length, _) = self.model, x.shape
        fused = self.qkv(x).reshape(rows, length, -1, model.queries_per_key + 2, model.head_size)
        query, key, value = fused.permute(0, 2, 3, 1, 4).split([model.queries_per_key, 1, 1], 2)
        query, key = self.family.rotate(query, positions), self.family.rotate(key, positions)
        bias = self.score_bias[..., :length, :length].to(x)
        if mask is not None:
            hidden_keys = (1 - mask).to(x)[:, None, None, None] * (1 - torch.eye(length).to(x))
            bias = bias + MASKED * hidden_keys
        scores = query @ key.transpose(-1, -2) * model.head_size**-0.5 + bias
        mixed = scores.softmax(-1) @ value
        return self.out(mixed.permute(0, 3, 1, 2, 4).reshape(rows, length, -1))


class Stage(nn.Module):
    """A pipeline stage, or the whole model. The first and last stages each hold the embedding."""

    def __init__(self, recipe: Recipe, layers: range, tp_rank: int = 0, tp: int = 1) -> None:
        super().__init__()
        model = self.model = recipe.model
        self.family = layers_for(model)
        self.is_first, self.is_last = layers.start == 0, layers.stop == model.layers
        if self.is_first or self.is_last:
            self.embed = nn.Embedding(model.vocabulary, model.hidden)
        for name, layer in self.family.opening_layers().items() if self.is_first else ():
            self.add_module(name, layer)
        self.blocks = nn.ModuleDict({str(n): Block(recipe, tp_rank, tp) for n in layers})
        if self.is_last:
            self.final_norm = self.family.norm()

    def forward(
        self, x: Tensor, positions: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        if positions is None:
            positions = torch.arange(x.shape[1], device=x.device)[None]
        if self.is_first:
            x = self.family.opening(self, self.embed(x), positions)
            x = functional.dropout(x, self.model.dropout, self.training)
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
        table = self.embed.weight
        if not isinstance(table, DTensor):
            return functional.linear(x, table)
        x = DTensor.from_local(x, table.device_mesh, [Replicate()], run_check=False)
        return functional.linear(x, table).full_tensor()


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
