"""A right Torch trainer on the test device, whose steps no hook sees, as with a CUDA graph.

The test device has no graphs. A step inside its capture stands for a replay. Argument: the folder.
"""

import sys
from pathlib import Path

import torch

from sameloss import probe

torch.manual_seed(0)
path, done = Path(sys.argv[1], "state.pt"), 0
model = torch.nn.Linear(8, 1).to("testdevice")
optimizer = torch.optim.SGD(model.parameters(), 0.01)


def train(rows):
    optimizer.zero_grad()
    loss = model(rows.to("testdevice")).square().mean()
    loss.backward()
    optimizer.step()
    return loss


for _ in range(3):
    train(torch.ones(4, 8))
with torch.testdevice.capture():
    train(torch.ones(4, 8))
if path.exists():
    done, weights = torch.load(path, map_location="cpu")
    model.load_state_dict(weights)

for step in range(done + 1, 30):
    with torch.testdevice.capture():
        loss = train(torch.randn(4, 8, generator=torch.Generator().manual_seed(step)))
    probe.step(step, loss=loss)
    if step % 4 == 0:
        torch.save((step, model.state_dict()), path)
