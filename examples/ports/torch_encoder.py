"""Trains Torch's own TransformerEncoder with AdamW. paddle_encoder.py is its port."""

import shared
import torch
from shared import HEADS, HIDDEN, LAYERS, VOCABULARY
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(HIDDEN, HEADS, 2 * HIDDEN, dropout=0.0, batch_first=True)
        self.embed = nn.Embedding(VOCABULARY, HIDDEN)
        self.encoder = nn.TransformerEncoder(layer, LAYERS)
        self.head = nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.encoder(self.embed(tokens)))


def build(seed=0):
    torch.manual_seed(seed)
    model = Model()
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)


def update(model, optimizer, step):
    tokens, labels = map(torch.tensor, shared.tokens(step))
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


if __name__ == "__main__":
    shared.main(build, update)
