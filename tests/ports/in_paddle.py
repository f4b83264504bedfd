"""The Paddle side of the tests of `save_portable` and `load_portable`. in_torch.py mirrors it."""

import importlib

import numpy as np
import paddle
import shared
from paddle import nn
from paddle import optimizer as optim
from ports.run import BaseRun, fp32, nudged

paddle.set_device("cpu")

OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(0.05, p),
    "momentum": lambda p: optim.Momentum(0.05, 0.9, p, weight_decay=0.01),
    "nesterov": lambda p: optim.Momentum(0.05, 0.9, p, use_nesterov=True),
    "adam": lambda p: optim.Adam(0.01, parameters=p, weight_decay=0.01, name="named"),
    "multi_tensor": lambda p: optim.Adam(0.01, parameters=p, use_multi_tensor=True),
    "amsgrad": lambda p: optim.Adam(0.01, 0.9, 0.5, parameters=p, amsgrad=True),
    "adamw": lambda p: optim.AdamW(0.01, parameters=p, weight_decay=0.1),
    "master": lambda p: optim.AdamW(0.01, parameters=p, weight_decay=0.1, multi_precision=True),
    "groups": lambda p: optim.AdamW(
        parameters=[{"params": p[:2], "beta1": 0.5, "beta2": 0.8}, {"params": p[2:]}]
    ),
    "forgetful": lambda p: optim.Adam(0.01, 0.25, 0.5, parameters=p),
    "reversed": lambda p: optim.Adam(0.01, parameters=p[::-1]),
    "rmsprop": lambda p: optim.RMSProp(0.01, parameters=p),
}


class Run(BaseRun):
    def bits(self):
        """All of the state, read by the framework's own route."""
        found = dict(self.model.state_dict())
        state = self.optimizer.state_dict() if self.optimizer else {}
        found |= {f"{name}.master": each for name, each in state.pop("master_weights", {}).items()}
        return {
            n: (str(t.dtype), [*t.shape], t.numpy().tobytes()) for n, t in (found | state).items()
        }

    def save_natively(self, folder, names=True):
        """Without `names`, the file lacks Paddle's own names, which show the layers' types."""
        weights = self.model.state_dict()
        paddle.save(
            weights if names else {n: t.numpy() for n, t in weights.items()},
            f"{folder}/model.pdparams",
        )
        if names:
            paddle.save(self.optimizer.state_dict(), f"{folder}/model.pdopt")

    def nudge(self, seed):
        random = np.random.RandomState(seed)
        for each in self.model.parameters():
            if not each.stop_gradient:
                each.set_value(nudged(each.numpy(), random))

    def forget_moments(self):
        for name, each in self.optimizer.state_dict().items():
            if "_pow_" not in name:
                each.set_value(paddle.zeros_like(each))

    def forget_steps(self):
        for name, each in self.optimizer.state_dict().items():
            if "_pow_" in name:
                each.set_value(paddle.full_like(each, 0.9 if "beta1" in name else 0.999))

    def transpose_squares(self):
        for layer in self.model.sublayers():
            if isinstance(layer, nn.Linear) and len(set(layer.weight.shape)) == 1:
                layer.weight.set_value(layer.weight.numpy().T.copy())

    def fill(self):
        """Make a step on gradients that need no kernel of the model's type."""
        for each in self.model.parameters():
            if not each.stop_gradient:
                gradient = self.random.randn(*each.shape).astype("float32")
                each.grad = paddle.to_tensor(gradient).astype(each.dtype)
        self.optimizer.step()
        self.optimizer.clear_grad()

    def devices(self):
        moments = [t for name, t in self.optimizer.state_dict().items() if "moment" in name]
        places = (str(each.place) for each in (*self.model.state_dict().values(), *moments))
        return {place.removeprefix("Place(").rstrip(":0)") for place in places}

    def reload(self):
        """Into a new optimizer, which keeps the state aside until its first step."""
        state = self.optimizer.state_dict()
        self.optimizer = OPTIMIZERS["adamw"](self.model.parameters())
        self.optimizer.set_state_dict(state)

    def apply(self, name, inputs):
        return self.model[name](paddle.to_tensor(inputs)).numpy()


def example(name, dtype="float32", seed=0):
    trainer = importlib.import_module(f"paddle_{name}")
    paddle.set_default_dtype(dtype)
    model, optimizer = trainer.build(seed)
    paddle.set_default_dtype("float32")
    if dtype != "float32":
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].astype(dtype))
        optimizer.set_lr(fp32(optimizer.get_lr()))
    return Run(model, optimizer, trainer.update, trainer.MAPPING)


class Zoo(nn.Layer):
    def __init__(self):
        super().__init__()
        self.raw = self.create_parameter([4, 4])
        self.embed = nn.Embedding(shared.VOCABULARY, 4)
        self.square = nn.Linear(4, 4)
        self.frozen = nn.Linear(4, 4)
        self.frozen.weight.stop_gradient = self.frozen.bias.stop_gradient = True
        self.unused = nn.Linear(4, 2)
        self.lstm = nn.LSTM(4, 4)
        self.bilinear = nn.Bilinear(4, 4, 4)
        self.conv = nn.Conv1D(8, 8, 1, bias_attr=False)
        self.batch_norm = nn.BatchNorm1D(8)
        self.instance_norm = nn.InstanceNorm1D(8)
        self.layer_norm = nn.LayerNorm([8, 4])
        self.register_buffer("order", paddle.randperm(8))
        self.register_buffer("mask", paddle.rand([4]) < 0)
        self.register_buffer("nothing", paddle.zeros([0, 2]))
        self.register_buffer("other_cache", paddle.rand([3]), persistable=False)

    def forward(self, tokens):
        x = self.embed(tokens.index_select(self.order, 1))
        x = x + self.lstm(self.frozen(self.square(x)))[0]
        x = x + self.bilinear(x.flatten(0, 1), x.flatten(0, 1)).reshape(x.shape)
        x = self.layer_norm(self.batch_norm(self.conv(x)) + self.instance_norm(x))
        return paddle.matmul(x @ self.raw, self.embed.weight, transpose_y=True)


def zoo(optimizer="adamw", dtype="float32", device="cpu", seed=0):
    paddle.set_device("cpu")  # the test device lacks some initializers
    paddle.seed(seed)
    with paddle.utils.unique_name.guard():  # so that `bits` has the same keys in each
        model = _cast(Zoo(), dtype)
    place = paddle.set_device(device)
    for each in model.state_dict().values():  # `model.to` fails on the LSTM's empty dropout state
        _replace(each, each._copy_to(place, True))
    update = importlib.import_module("paddle_encoder").update
    return Run(model, OPTIMIZERS[optimizer](model.parameters()), update)


def linears(shapes, optimizer="adam", dtype="float32", tied=(), frozen=(), omitted=()):
    """Linear layers from {name: (out, in)}. The optimizer does not hold the `omitted` ones."""
    layers = {name: nn.Linear(i, o, bias_attr=False) for name, (o, i) in shapes.items()}
    model = _cast(nn.LayerDict(layers), dtype)
    for name in tied[1:]:
        model[name].weight = model[tied[0]].weight
    for name in frozen:
        model[name].weight.stop_gradient = True
    held = [each for name, each in model.named_parameters() if name.split(".")[0] not in omitted]
    return Run(model, OPTIMIZERS[optimizer](held))


def fused_linears():
    fused = paddle.incubate.nn.FusedLinear
    layers = {"a": fused(2, 2), "b": fused(2, 2, transpose_weight=True)}
    for layer in layers.values():
        layer.weight.set_value(np.array([[1, 2], [3, 4]], "float32"))
    return Run(nn.LayerDict(layers))


def _cast(model, dtype):
    for each in model.state_dict().values():
        if each.dtype == paddle.float32 and dtype != "float32":
            _replace(each, each.astype(dtype))
    return model


def _replace(tensor, values):
    tensor.get_tensor()._share_data_with(values.get_tensor())


def unsupported(what, folder):
    if what == "empty":
        with paddle.LazyGuard():
            return Run(nn.Linear(2, 2)).save(folder)
    model = nn.Linear(2, 2)
    if what == "foreign":
        return Run(model, optim.Adam(parameters=nn.Linear(2, 2).parameters())).save(folder)
    mesh = paddle.distributed.ProcessMesh([0], ["x"])
    if what == "sharded model":
        model.weight = paddle.distributed.shard_tensor(
            model.weight, mesh, [paddle.distributed.Shard(0)]
        )
        return Run(model).save(folder)
    sharded = paddle.distributed.shard_optimizer(optim.AdamW(parameters=model.parameters()))
    return Run(model, sharded).save(folder)
