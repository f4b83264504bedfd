"""The Torch side of the tests of `save_portable` and `load_portable`. in_paddle.py mirrors it."""

import importlib
import tempfile
from pathlib import Path

import numpy as np
import shared
import torch
from ports.run import BaseRun, fp32, nudged
from safetensors.torch import save_file
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.05),
    "momentum": lambda p: optim.SGD(p, 0.05, 0.9, weight_decay=0.01),
    "nesterov": lambda p: optim.SGD(p, 0.05, 0.9, nesterov=True),
    "adam": lambda p: optim.Adam(p, 0.01, weight_decay=0.01),
    "multi_tensor": lambda p: optim.Adam(p, 0.01, fused=True),
    "amsgrad": lambda p: optim.Adam(p, 0.01, (0.9, 0.5), amsgrad=True),
    "adamw": lambda p: optim.AdamW(p, 0.01, weight_decay=0.1),
    "groups": lambda p: optim.AdamW([{"params": p[:2], "betas": (0.5, 0.8)}, {"params": p[2:]}]),
    "forgetful": lambda p: optim.Adam(p, 0.01, (0.25, 0.5)),
    "reversed": lambda p: optim.Adam(p[::-1], 0.01),
    "rmsprop": lambda p: optim.RMSprop(p),
}


class Run(BaseRun):
    def bits(self):
        """All of the state, read by the framework's own route."""
        found = dict(self.model.state_dict())
        for index, slots in self.optimizer.state_dict()["state"].items() if self.optimizer else ():
            found |= {f"{index}.{name}": each for name, each in slots.items()}
        return {name: (str(t.dtype), t.shape[:], _bytes(t)) for name, t in found.items()}

    def save_natively(self, folder, as_safetensors=False):
        folder.mkdir()
        state = {"net": self.model.state_dict(), "opt": self.optimizer.state_dict()}
        if as_safetensors:
            save_file(state.pop("net"), folder / "model.safetensors", {"format": "pt"})
        torch.save(state, folder / "last.pt")

    def nudge(self, seed):
        random = np.random.RandomState(seed)
        for each in self.model.parameters():
            each.data.copy_(torch.tensor(nudged(each.detach().numpy(), random)))

    def forget_moments(self):
        for slots in self.optimizer.state.values():
            for name in slots.keys() - {"step"}:
                slots[name].zero_()

    def forget_steps(self):
        for slots in self.optimizer.state.values():
            slots["step"].zero_()

    def transpose_squares(self):
        for layer in self.model.modules():
            if isinstance(layer, nn.Linear) and layer.in_features == layer.out_features:
                layer.weight.data = layer.weight.data.T.contiguous()

    def fill(self):
        """Make a step on gradients that need no kernel of the model's type."""
        for each in self.model.parameters():
            if each.requires_grad:
                each.grad = torch.tensor(self.random.randn(*each.shape)).to(each.dtype).to(each)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def batch_norm_sizes(self):
        """How many values each running variance is taken over. This trains a step."""
        sizes = {}
        for name, layer in self.model.named_modules():
            if hasattr(layer, "running_var"):
                layer.register_forward_pre_hook(
                    lambda _, x, name=name: sizes.update({name: x[0][:, 0].numel()})
                )
        self.train(1, 1)
        return sizes

    def devices(self):
        moments = [t for s in self.optimizer.state.values() for n, t in s.items() if n != "step"]
        return {each.device.type for each in (*self.model.state_dict().values(), *moments)}

    def wrap(self):
        self.model.square = torch.compile(self.model.square)
        self.model.conv = checkpoint_wrapper(self.model.conv)
        self.model.batch_norm = nn.DataParallel(self.model.batch_norm)
        self.model = nn.DataParallel(self.model)

    def apply(self, name, inputs):
        return self.model.get_submodule(name)(torch.tensor(inputs)).detach().numpy()


def _bytes(tensor):
    return tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def example(name, dtype="float32", seed=0):
    trainer = importlib.import_module(f"torch_{name}")
    model, optimizer = trainer.build(seed)
    if dtype != "float32":
        model.to(getattr(torch, dtype))
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(getattr(torch, dtype)))
        _round_settings(model, optimizer)
    return Run(model, optimizer, trainer.update)


def _round_settings(model, optimizer):
    """As Paddle does even in float64: see the finding float64_has_fp32_settings."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eps, layer.momentum = fp32(layer.eps), 1 - fp32(1 - layer.momentum)
    for group in optimizer.param_groups:
        group.update({name: fp32(group[name]) for name in ("lr", "momentum", "weight_decay")})


class Zoo(nn.Module):
    """A layer of each kind that the frameworks store differently, and some that they do not."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(shared.VOCABULARY, 4)
        self.square = nn.Linear(4, 4)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.unused = nn.Linear(4, 2)
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.bilinear = nn.Bilinear(4, 4, 4)
        self.conv = nn.Conv1d(8, 8, 1, bias=False)
        self.batch_norm = nn.BatchNorm1d(8)
        self.instance_norm = nn.InstanceNorm1d(8, affine=True)
        self.layer_norm = nn.LayerNorm([8, 4])
        self.raw = nn.Parameter(torch.randn(4, 4))
        self.head = nn.Linear(4, shared.VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("order", torch.randperm(8))
        self.register_buffer("mask", torch.rand(4) < 2)
        self.register_buffer("nothing", torch.zeros(0, 2))
        self.register_buffer("cache", torch.rand(3), persistent=False)

    def forward(self, tokens):
        x = self.embed(tokens[:, self.order])
        x = x + self.lstm(self.frozen(self.square(x)))[0]
        x = x + self.bilinear(x.flatten(0, 1), x.flatten(0, 1)).reshape(x.shape)
        x = self.layer_norm(self.batch_norm(self.conv(x)) + self.instance_norm(x))
        return self.head(x @ self.raw)


def zoo(optimizer="adamw", dtype="float32", device="cpu", seed=0):
    torch.manual_seed(seed)
    model = Zoo().to(getattr(torch, dtype)).to(device)
    model.head.weight = model.embed.weight  # a move to another type of device may untie them
    update = importlib.import_module("torch_encoder").update
    return Run(model, OPTIMIZERS[optimizer](list(model.parameters())), update)


def linears(shapes, optimizer="adam", dtype="float32", tied=(), frozen=(), omitted=()):
    """Linear layers from {name: (out, in)}. The optimizer does not hold the `omitted` ones."""
    model = nn.ModuleDict({name: nn.Linear(i, o, bias=False) for name, (o, i) in shapes.items()})
    model.to(getattr(torch, dtype))
    for name in tied[1:]:
        model[name].weight = model[tied[0]].weight
    for name in frozen:
        model[name].requires_grad_(False)
    held = [each for name, each in model.named_parameters() if name.split(".")[0] not in omitted]
    return Run(model, OPTIMIZERS[optimizer](held))


def gpt2_linear():
    from transformers.pytorch_utils import Conv1D

    return Run(nn.ModuleDict({"a": Conv1D(4, 4)}))


def llama():
    """The sharded example's model, in one process."""
    trainer = importlib.import_module("torch_llama")
    model = trainer.build()
    return Run(model, trainer.optimizer_of(model), trainer.update)


def with_extra_state():
    class Extra(nn.Linear):
        def get_extra_state(self):
            return {"scale": 2} if self.in_features == 1 else None

    return Run(nn.ModuleDict({"a": Extra(1, 1), "b": Extra(2, 2)}))


def unsupported(what, folder):
    model = nn.Linear(2, 2, device="meta" if what == "empty" else "cpu")
    if what in ("empty", "foreign"):
        optimizer = optim.Adam(nn.Linear(2, 2).parameters()) if what == "foreign" else None
        return Run(model, optimizer).save(folder)
    from torch import distributed
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with tempfile.TemporaryDirectory() as meeting:
        distributed.init_process_group("gloo", Path(meeting, "a").as_uri(), rank=0, world_size=1)
        try:
            if what == "sharded model":
                return Run(FullyShardedDataParallel(model, device_id=torch.device("cpu"))).save(
                    folder
                )
            return Run(model, ZeroRedundancyOptimizer(model.parameters(), optim.Adam)).save(folder)
        finally:
            distributed.destroy_process_group()
