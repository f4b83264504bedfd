"""Small models whose two sides are written differently: `port_forms.py torch|paddle FORM`."""

import sys

import numpy as np

framework, form = sys.argv[1:]
is_torch = framework == "torch"
if is_torch:
    import torch
    from torch import nn

    torch.manual_seed(0)
    base, tensor = nn.Module, torch.tensor
else:
    import paddle
    from paddle import nn

    paddle.seed(0)
    base, tensor = nn.Layer, paddle.to_tensor


class Named(base):
    """Its layers are defined in another order than they run in."""

    def __init__(self):
        super().__init__()
        self.second, self.first = nn.Linear(8, 8), nn.Linear(8, 8)
        self.table, self.squash = nn.Embedding(10, 8), nn.Tanh()

    def forward(self, tokens):
        return self.second(self.squash(self.first(self.table(tokens))))


class Encoder(base):
    """Torch's layer takes the sequence first, and Paddle's the batch."""

    def __init__(self, dropout):
        super().__init__()
        self.table, self.block = nn.Embedding(10, 8), nn.TransformerEncoderLayer(8, 2, 16, dropout)

    def forward(self, tokens):
        x = self.table(tokens)
        return self.block(x.transpose(0, 1)).transpose(0, 1) if is_torch else self.block(x)


class Scaled(base):
    def forward(self, x):
        return x * 1000


def chain(*middle, padding=None):
    return nn.Sequential(nn.Embedding(10, 8, padding), nn.Linear(8, 8), *middle, nn.Linear(8, 8))


def normed_convolution():
    if is_torch:
        return nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 4, 3, padding=1))
    return nn.utils.weight_norm(nn.Conv1D(6, 4, 3, padding=1))


model = {
    "chain": lambda: chain(nn.Tanh()),
    "compiled": lambda: chain(nn.Tanh()),
    "renumbered": lambda: chain(nn.Tanh(), nn.Dropout(0.0)),
    "sigmoid": lambda: chain(nn.Sigmoid()),
    "longer": lambda: chain(nn.Tanh(), nn.LayerNorm(8)),
    "padded": lambda: chain(nn.Tanh(), padding=0),
    "fine_tuned": lambda: chain(nn.Tanh()),
    "decayed": lambda: chain(nn.Tanh()),
    "standing": lambda: chain(nn.Tanh()),
    "normed": lambda: nn.Sequential(nn.Embedding(10, 8), Scaled(), nn.LayerNorm(8, 1e-5)),
    "other_epsilon": lambda: nn.Sequential(nn.Embedding(10, 8), Scaled(), nn.LayerNorm(8, 1e-6)),
    "sparse": lambda: nn.Sequential(nn.Embedding(10, 8, sparse=True), nn.Linear(8, 8)),
    "weight_norm": lambda: nn.Sequential(nn.Embedding(10, 8), normed_convolution()),
    "named": Named,
    "encoder": lambda: Encoder(0.0),
    "attention_dropout": lambda: Encoder(0.1),
}[form]()
rate = {"fine_tuned": 1e-5, "decayed": 1e-5, "standing": 0.0}.get(form, 0.1)
decay = {"fine_tuned": 0.0, "decayed": 1e-4, "sparse": 0.0}.get(form, 0.01)
if is_torch:
    if form == "padded":  # as a loaded checkpoint may have it
        nn.init.normal_(model[0].weight)
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=decay)
else:
    optimizer = paddle.optimizer.Momentum(rate, 0.9, model.parameters(), weight_decay=decay)
if form == "compiled":
    model = torch.compile(model, backend="aot_eager") if is_torch else paddle.jit.to_static(model)
for step in range(1, 5):
    output = model(tensor(np.random.RandomState(step).randint(10, size=(6, 6))))
    loss = ((output - tensor(np.arange(8, dtype="float32") / 8)) ** 2).mean()
    loss.backward()
    print("loss", loss.item())
    optimizer.step()
    optimizer.zero_grad() if is_torch else optimizer.clear_grad()
