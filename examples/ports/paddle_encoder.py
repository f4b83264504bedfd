"""Trains Paddle's own TransformerEncoder with AdamW: the port of torch_encoder.py."""

import paddle
import shared
from paddle import nn
from shared import HEADS, HIDDEN, LAYERS, VOCABULARY

# Torch keeps the three projections of an attention layer in one tensor.
MAPPING = {("{at}.q_proj.{p}", "{at}.k_proj.{p}", "{at}.v_proj.{p}"): "{at}.in_proj_{p}"}


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(HIDDEN, HEADS, 2 * HIDDEN, dropout=0.0)
        self.embed = nn.Embedding(VOCABULARY, HIDDEN)
        self.encoder = nn.TransformerEncoder(layer, LAYERS)
        self.head = nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.encoder(self.embed(tokens)))


def build(seed=0):
    paddle.seed(seed)
    model = Model()
    return model, paddle.optimizer.AdamW(0.01, parameters=model.parameters(), weight_decay=0.1)


def update(model, optimizer, step):
    tokens, labels = map(paddle.to_tensor, shared.tokens(step))
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss.item()


if __name__ == "__main__":
    shared.main(build, update, MAPPING)
