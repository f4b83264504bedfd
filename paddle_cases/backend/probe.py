"""Reads a user's Paddle objects for `sameloss check`, with no collective and no change to them."""

import math
import re
import sys
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.base import core

from sameloss.common.arrays import Array
from sameloss.common.state.keys import Role
from sameloss.paddle_cases.backend import optimizer_state
from sameloss.suite.backend.parts import OptimizerState
from sameloss.suite.check.probe.hashing import memory_of, pieces, spread

ROLES = {
    paddle.Tensor: "plain",
    paddle.nn.Layer: "model",
    paddle.optimizer.Optimizer: "optimizer",
    paddle.optimizer.lr.LRScheduler: "scheduler",
    paddle.amp.AmpScaler: "scaler",
}
TRACKER = "paddle.distributed.fleet.layers.mpu.random"
MAX_DEVICES = 16  # Paddle keeps figures of memory for no more


def role(kind: type) -> str | None:
    return next((name for base, name in ROLES.items() if issubclass(kind, base)), None)


def is_tensor(value: object) -> bool:
    return isinstance(value, paddle.Tensor)


def arrays(tensor: Any) -> Iterator[Array]:
    for part in _plain(tensor):
        for piece in pieces(part):
            dense = piece if piece.place.is_cpu_place() else piece.cpu()
            if dense.is_contiguous():
                yield memory_of(dense)
            else:  # `contiguous()` would change the tensor that it is called on
                yield dense.numpy().reshape(-1).view(f"u{min(dense.element_size(), 8)}")


def numbers(tensor: Any) -> list[float]:
    return [float(x) for part in _plain(tensor) for x in part.astype("float64").numpy().flat]


def sample(tensor: Any, count: int) -> list[float]:
    parts = (part for part in _plain(tensor) if not part.is_complex() and 0 not in part.shape)
    found: list[float] = []
    for part in parts:
        chosen = spread(math.prod(part.shape), count)
        if part.dtype == paddle.float32 and part.place.is_cpu_place() and part.is_contiguous():
            found += memory_of(part).view("float32")[chosen].tolist()  # Paddle's slices are slow
        else:
            found += numbers(part.reshape([-1])[chosen])
    return found


def local_shapes(tensor: Any) -> list[tuple[int, ...]]:
    return [tuple(part.shape) for part in _plain(tensor)]


def needs_gradient(tensor: Any) -> bool:
    return not tensor.stop_gradient


def gradient(tensor: Any) -> Any:
    main = getattr(tensor, "main_grad", None)
    return tensor.grad if main is None and tensor.is_leaf else main


def layers(model: Any) -> dict[str, Any] | None:
    model = model.network if isinstance(model, paddle.Model) else model
    if not isinstance(model, paddle.nn.Layer):
        return None
    return dict(model.named_sublayers(include_self=True))


def has_tensors(model: Any) -> bool:
    return any(tensors(layer) for layer in model.sublayers(include_self=True))


def tensors(layer: Any) -> list[tuple[str, Role, Any]]:
    # Paddle keeps a batch norm's statistics as parameters.
    found = [
        (name, Role.BUFFER if name in ("_mean", "_variance") else Role.PARAMETER, parameter)
        for name, parameter in layer._parameters.items()
    ]
    unsaved = layer._non_persistable_buffer_names_set
    for name, buffer in layer._buffers.items():
        found.append((name, Role.UNSAVED_BUFFER if name in unsaved else Role.BUFFER, buffer))
    return [each for each in found if each[2] is not None]


def optimizers(given: Any) -> list[Any]:
    return [] if (plain := optimizer_state.unwrap(given)) is None else [plain]


def optimizer(optimizer: Any) -> OptimizerState:
    parameters, slots, loaded = optimizer_state.parameters(optimizer), [], _loaded(optimizer)
    for parameter in parameters:
        master, accumulators = optimizer_state.slots(optimizer, parameter)
        slots += [] if master is None else [(parameter, "master", master)]
        for owner in (f"{parameter.name}_fp32_master_0", f"slice@{parameter.name}", parameter.name):
            accumulators = accumulators or loaded.get(owner, {})
        slots += [(parameter, name, tensor) for name, tensor in accumulators.items()]
    powers = {f"{tensor.item():.5g}" for _, name, tensor in slots if name == "beta2_pow_acc"}
    return OptimizerState(parameters, slots, [optimizer.get_lr()], {"beta2 power": powers})


def _loaded(optimizer: Any) -> dict[str, dict[str, Any]]:
    """The slots that were loaded, by their owner. They wait aside until the first update."""
    kind = type(optimizer)  # it has its slots' names as `_moment1_acc_str` and so on
    slots = "|".join(str(getattr(kind, key)) for key in dir(kind) if key.endswith("_str"))
    found: dict[str, dict[str, Any]] = {}
    for key, tensor in optimizer._accumulators_holder.items():
        if match := re.fullmatch(rf"(.+?)_({slots})_\d+", key):
            found.setdefault(match[1], {})[match[2]] = tensor
    return found


def is_global(generator: Any) -> bool:
    return False  # Paddle has no generator objects


def generators() -> dict[str, bytes]:
    # An idle device is left out, since a right resume need not restore its generator. Unlike a
    # count of the devices, these figures start no driver.
    used = [n for n in range(MAX_DEVICES) if core.device_memory_stat_peak_value("Reserved", n)]
    states = {"Paddle": core.default_cpu_generator().get_state()}
    for index in used:
        kind, generator = _generator_of_device(index)
        states[f"Paddle {kind}:{index}"] = generator.get_state()
    module = sys.modules.get(TRACKER)  # noqa: TID251 (never import a new one)
    if module and (tracker := module.get_rng_state_tracker()).states_:
        for name, by_device in tracker.get_states_tracker().items():
            if paddle.get_device() == "cpu":
                states[f"fleet's {name}"] = by_device[0]
            else:
                states |= {f"fleet's {name}:{index}": by_device[index] for index in used}
    return {name: _bits(state) for name, state in states.items()}


def _generator_of_device(index: int) -> tuple[str, Any]:
    """The kind of accelerator that this Paddle has, and the generator of one of them."""
    if plug_ins := core.get_all_custom_device_type():
        place = paddle.CustomPlace(plug_ins[0], index)
        return plug_ins[0], core.default_custom_device_generator(place)
    if paddle.is_compiled_with_xpu():
        return "XPU", core.default_xpu_generator(index)
    return "CUDA", core.default_cuda_generator(index)


def is_capturing() -> bool:
    """Whether kernels are being recorded for a CUDA graph."""
    return bool(core.is_cuda_graph_capturing())


def rank_and_world() -> tuple[int, int] | None:
    distributed = paddle.distributed
    if distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _plain(tensor: Any) -> Iterator[Any]:
    """The dense tensor that holds this rank's values, if it has any."""
    tensor = getattr(tensor, "fw_storage", tensor)  # sharding stage 3 keeps a slice there
    if tensor.is_dist():
        tensor = tensor._local_value()
    if tensor.is_sparse():
        tensor = tensor.values()
    if tensor._is_initialized():
        yield tensor.detach()


def _bits(state: Any) -> bytes:
    _, seed, offset, *engines = state.__getstate__()
    return f"{seed} {offset} ".encode() + b"".join(map(bytes, engines))
