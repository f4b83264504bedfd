"""A GPT-like model in Torch, with fused attention and dropout."""

import torch
from torch import nn
from torch.nn import functional

HEAD = 64


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attend, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(0.1)

    def forward(self, hidden):
        parts = self.attend(self.before_attention(hidden)).chunk(3, dim=-1)
        heads = [each.reshape(*hidden.shape[:2], -1, HEAD).transpose(1, 2) for each in parts]
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.project(attended.transpose(1, 2).reshape(hidden.shape))
        return hidden + self.dropout(self.down(functional.gelu(self.up(self.before_mlp(hidden)))))


class LanguageModel(nn.Module):
    def __init__(self, words, width, depth):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embedding(tokens))))


def batch_of(step, words, rows, length):
    """Each row counts on from a random word, so there is something to learn."""
    first = torch.randint(words, (rows, 1), generator=torch.Generator().manual_seed(step))
    return (first + 3 * torch.arange(length + 1)) % words


def loss_of(model, tokens, in_bf16=True):
    # A CUDA graph cannot be captured with autocast's cache.
    with torch.autocast(tokens.device.type, torch.bfloat16, in_bf16, cache_enabled=False):
        logits = model(tokens[:, :-1])
    return functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
