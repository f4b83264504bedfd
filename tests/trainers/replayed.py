"""A Torch trainer on the test device, whose steps no hook sees, as with a CUDA graph.

The test device has no graphs. A step inside its capture stands for a replay, which it announces as
the hook on Torch's graphs does. Its sums are noisy. Arguments: the folder, and maybe `forgets`.
"""

import os
import sys
from pathlib import Path

import torch

from sameloss import probe
from sameloss.suite.check.probe.watcher import current

torch.manual_seed(0)
path, done = Path(sys.argv[1], "state.pt"), 0
model = torch.nn.Linear(8, 1).to("testdevice")
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def train(rows):
    optimizer.zero_grad()
    loss = model(rows.to("testdevice")).square().mean()
    (loss * (1 + os.urandom(1)[0] * 2**-23)).backward()
    optimizer.step()
    return loss


for _ in range(3):
    train(torch.ones(4, 8))
with torch.testdevice.capture():
    train(torch.ones(4, 8))
if path.exists():
    done, weights, momenta = torch.load(path, map_location="cpu")
    model.load_state_dict(weights)
    if "forgets" not in sys.argv:
        optimizer.load_state_dict(momenta)

for step in range(done + 1, 30):
    current().replay_starts()
    with torch.testdevice.capture():
        loss = train(torch.randn(4, 8, generator=torch.Generator().manual_seed(step)))
    probe.step(step, loss=loss)
    if step % 4 == 0:
        torch.save((step, model.state_dict(), optimizer.state_dict()), path)
