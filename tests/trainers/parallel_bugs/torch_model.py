"""A tiny language model in Torch, and its training in one process."""

import recipe
import torch
from recipe import CHOSEN, EXPERTS, HEAD_WIDTH, IGNORED, INNER, LAYERS, VOCABULARY, WIDTH
from torch import nn
from torch.nn import functional


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)
        )
        self.first_position = 0

    def forward(self, x):
        query, key, value = (
            projection(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        mixed = self.attend(self.rotate(query), self.rotate(key), value)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def rotate(self, x):
        cos, sin = map(torch.from_numpy, recipe.rotary_tables(self.first_position, x.shape[2]))
        first, second = x.chunk(2, -1)
        return (x * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)

    def attend(self, query, key, value):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, INNER, bias=False) for _ in range(2))
        self.down = nn.Linear(INNER, WIDTH)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class FusedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up = nn.Linear(WIDTH, 2 * INNER, bias=False)
        self.down = nn.Linear(INNER, WIDTH)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(functional.silu(gate) * up)


class Mixture(nn.Module):
    def __init__(self, held=range(EXPERTS)):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleDict({str(number): Mlp() for number in held})

    def forward(self, x):
        scores, chosen = self.router(x).float().softmax(-1).topk(CHOSEN)
        return self.mix(x.flatten(0, 1), scores.flatten(0, 1), chosen.flatten(0, 1)).view_as(x)

    def mix(self, x, scores, chosen):
        """Add up what the experts that are held here give for each token."""
        total = torch.zeros_like(x)
        for number, expert in self.experts.items():
            rows, places = torch.where(chosen == int(number))
            total = total.index_add(0, rows, expert(x[rows]) * scores[rows, places, None])
        return total


MLPS = {"plain": Mlp, "tied": Mlp, "fused": FusedMlp, "experts": Mixture}


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mlp_norm, self.mlp = nn.LayerNorm(WIDTH), mlp

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Model(nn.Module):
    """A pipeline's stage sets the layers that it lacks to None."""

    def __init__(self, options):
        super().__init__()
        self.bf16 = options.bf16
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({str(n): Block(MLPS[options.model]()) for n in range(LAYERS)})
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        if options.model == "tied":
            self.head.weight = self.embed.weight

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
            x = self.embed(x) if self.embed else x
            for block in self.blocks.values():
                x = block(x)
            return self.head(self.norm(x)) if self.head else x


def summed_loss(logits, labels):
    return functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="sum")


def count(labels):
    return int((labels != IGNORED).sum())


class OneProcess:
    """The reference. Each layout overrides what it does otherwise."""

    BUGS = ()

    def __init__(self, options, rank):
        self.options, self.bug, self.rank = options, options.bug, rank
        self.model = self.build()
        self.optimizer = torch.optim.AdamW(self.owned(), recipe.RATE, weight_decay=recipe.DECAY)

    def build(self):
        return self.load(Model(self.options))

    def load(self, model):
        weights = recipe.starting_weights(self.options)
        for name, parameter in model.named_parameters():
            part = recipe.own_part(weights[name], parameter.shape, self.rank)
            parameter.detach().copy_(torch.from_numpy(part))
        return model

    def owned(self):
        return list(self.model.parameters())

    def train(self, tokens, labels):
        loss = self.backward(tokens, labels)
        self.clip()
        self.optimizer.step()
        self.model.zero_grad()
        return loss

    def backward(self, tokens, labels):
        """Leave the reduced gradients in the model, and return the global batch's mean loss."""
        loss = summed_loss(self.model(tokens), labels) / count(labels)
        loss.backward()
        return loss.item()

    def clip(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), recipe.CLIP)
