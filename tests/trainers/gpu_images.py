"""Trains a residual network as on a GPU: cuDNN's autotuner, channels last, fp16 and a loss scaler.

Arguments: the folder, the kind of device, and `momentum` to lose that. Without a GPU it is smaller.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

path, kind, lost = Path(sys.argv[1], "state.pt"), sys.argv[2], sys.argv[3:]
WIDTHS, ROWS, SIDE = ((64, 128, 256), 64, 64) if kind == "cuda" else ((4, 8), 4, 8)


def convolution(inputs, outputs, size=3, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.second = convolution(inputs, outputs, 3, 2), convolution(outputs, outputs)
        self.shortcut = convolution(inputs, outputs, 1, 2)

    def forward(self, images):
        return (self.shortcut(images) + self.second(self.first(images).relu())).relu()


torch.backends.cudnn.benchmark = True
torch.manual_seed(0)
model = nn.Sequential(
    convolution(3, WIDTHS[0]),
    nn.ReLU(),
    nn.MaxPool2d(3, 1, 1),
    *map(Residual, WIDTHS, WIDTHS[1:]),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(WIDTHS[-1], 10),
).to(kind, memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
scaler = torch.amp.GradScaler(kind, init_scale=256, growth_interval=3)
parts, done = {"model": model, "optimizer": optimizer, "scaler": scaler}, 0
if path.exists():
    saved = torch.load(path, map_location="cpu")
    done = saved["step"]
    for name, part in parts.items():
        if part is not optimizer or "momentum" not in lost:
            part.load_state_dict(saved[name])

for step in range(done + 1, 100):
    draws = torch.Generator().manual_seed(step)
    labels = torch.randint(10, (ROWS,), generator=draws)
    images = torch.randn(ROWS, 3, SIDE, SIDE, generator=draws) + labels.view(-1, 1, 1, 1) / 10
    with torch.autocast(kind, torch.float16):
        loss = functional.cross_entropy(model(images.to(kind)), labels.to(kind))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.7f}")
    if step % 4 == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state | {"step": step}, path.with_name("new"))
        path.with_name("new").replace(path)
