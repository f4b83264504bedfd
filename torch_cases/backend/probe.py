"""Reads a user's Torch objects for `sameloss check`, with no collective and no change to them."""

from collections.abc import Iterator
from typing import Any

import torch

from sameloss.common.arrays import Array
from sameloss.common.state.keys import Role
from sameloss.suite.backend.parts import OptimizerState
from sameloss.suite.check.probe.hashing import memory_of, pieces, spread
from sameloss.torch_cases.backend import optimizer_state


def role(kind: type) -> str | None:
    if issubclass(kind, torch.Tensor):
        return "plain"
    if issubclass(kind, torch.nn.Module):
        return "model"
    if issubclass(kind, torch.optim.Optimizer):
        return "optimizer"
    if issubclass(kind, torch.amp.GradScaler):
        return "scaler"
    if issubclass(kind, torch.Generator):
        return "generator"
    # By their methods, since DeepSpeed's schedulers have no base class of Torch's.
    is_scheduler = all(hasattr(kind, name) for name in ("step", "state_dict", "get_last_lr"))
    return "scheduler" if is_scheduler else None


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def arrays(tensor: Any) -> Iterator[Array]:
    for part in _plain(tensor):
        for piece in pieces(part):
            dense = piece.cpu().contiguous()
            yield memory_of(dense)


def numbers(tensor: Any) -> list[float]:
    return [float(x) for part in _plain(tensor) for x in part.reshape(-1).tolist()]


def sample(tensor: Any, count: int) -> list[float]:
    parts = (part for part in _plain(tensor) if not part.is_complex())
    return [float(x) for p in parts for x in p.reshape(-1)[spread(p.numel(), count)].tolist()]


def local_shapes(tensor: Any) -> list[tuple[int, ...]]:
    return [tuple(part.shape) for part in _plain(tensor)]


def needs_gradient(tensor: Any) -> bool:
    return bool(tensor.requires_grad)


def gradient(tensor: Any) -> Any:
    main = getattr(tensor, "main_grad", None)
    return tensor.grad if main is None and tensor.is_leaf else main


def layers(model: Any) -> dict[str, Any] | None:
    if not isinstance(model, torch.nn.Module):
        model = getattr(model, "submod", None)  # a pipeline stage
    return dict(model.named_modules()) if isinstance(model, torch.nn.Module) else None


def has_tensors(model: Any) -> bool:
    return any(tensors(layer) for layer in model.modules())


def tensors(layer: Any) -> list[tuple[str, Role, Any]]:
    found = [(name, Role.PARAMETER, tensor) for name, tensor in layer._parameters.items()]
    unsaved = getattr(layer, "_non_persistent_buffers_set", ())
    for name, buffer in layer._buffers.items():
        found.append((name, Role.UNSAVED_BUFFER if name in unsaved else Role.BUFFER, buffer))
    return [each for each in found if each[2] is not None]


def optimizers(given: Any) -> list[Any]:
    held = getattr(given, "__dict__", {})
    for name in ("optimizers", "chained_optimizers"):  # as torchtitan and Megatron keep them
        if isinstance(inner := held.get(name), list | tuple | dict):
            members = inner.values() if isinstance(inner, dict) else inner
            return [each for member in members for each in optimizers(member)]
    if (plain := optimizer_state.unwrap(given)) is None:
        return []
    return [plain] if plain is given else optimizers(plain)


def optimizer(optimizer: Any) -> OptimizerState:
    groups, listed = optimizer.param_groups, optimizer_state.parameters(optimizer)
    # DeepSpeed's stage 3 lists its master copies only while it updates them.
    parameters = list({id(p): p for p in (*optimizer.state, *listed) if is_tensor(p)}.values())
    order = {id(parameter): index for index, parameter in enumerate(listed)}
    parameters.sort(key=lambda parameter: order.get(id(parameter), len(order)))
    slots = [(p, *slot) for p in parameters for slot in optimizer_state.slots(optimizer, p).items()]
    steps = [value for _, name, value in slots if name == "step"]
    steps += [group["step"] for group in groups if "step" in group]
    return OptimizerState(
        parameters,
        [slot for slot in slots if slot[1] != "step"],
        [float(group["lr"]) for group in groups if group.get("lr") is not None],
        {"step count": {f"{float(step):.0f}" for step in steps}},
        [{k: v for k, v in g.items() if k != "params" and "lr" not in k} for g in groups],
    )


def is_global(generator: Any) -> bool:
    defaults = (torch.default_generator, *torch.cuda.default_generators)
    return any(generator is each for each in defaults)


def generators() -> dict[str, bytes]:
    states = {"Torch": torch.get_rng_state()}
    kind = _started_accelerator()
    if kind and hasattr(module := torch.get_device_module(kind), "get_rng_state"):
        name = "CUDA" if kind == "cuda" else kind
        for index in range(module.device_count()):
            if _is_in_use(module, index):
                states[f"{name}:{index}"] = module.get_rng_state(index)
    return {name: memory_of(state).tobytes() for name, state in states.items()}


def is_capturing() -> bool:
    """Whether kernels are being recorded for a CUDA graph, or for another accelerator's."""
    if not (kind := _started_accelerator()):
        return False
    module = torch.get_device_module(kind)
    return hasattr(module, "is_current_stream_capturing") and module.is_current_stream_capturing()


def _started_accelerator() -> str | None:
    """The kind of accelerator whose driver the trainer has started. Asking more would start it."""
    if torch.cuda.is_initialized():
        return "cuda"
    device = torch.accelerator.current_accelerator()
    is_started = device and getattr(torch.get_device_module(device), "is_initialized", bool)()
    return device.type if is_started else None


def _is_in_use(module: Any, index: int) -> bool:
    """The current device does not tell: `to("cuda:1")` leaves it as it is.

    An idle device is left out, since a right resume need not restore its generator.
    """
    if module is torch.cuda:  # whose memory may come from an allocator that keeps no figures
        return bool(torch._C._cuda_hasPrimaryContext(index))
    if hasattr(module, "memory_reserved"):
        return bool(module.memory_reserved(index))
    return bool(index == module.current_device())


def rank_and_world() -> tuple[int, int] | None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _plain(tensor: Any) -> Iterator[Any]:
    """The dense tensors that hold this rank's values."""
    if torch.nn.parameter.is_lazy(tensor):
        return
    if hasattr(tensor, "__tensor_flatten__"):  # DTensor, and quantized subclasses
        for name in tensor.__tensor_flatten__()[0]:
            if is_tensor(inner := getattr(tensor, name)):
                yield from _plain(inner)
    elif tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        yield from (sparse.indices(), sparse.values())
    elif tensor.untyped_storage().data_ptr():  # not on the meta device, nor freed by FSDP
        yield tensor.detach()
