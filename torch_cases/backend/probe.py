"""Reads a user's Torch objects for `sameloss check`, with no collective and no change to them."""

from collections.abc import Iterator
from typing import Any

import torch

from sameloss.common.arrays import Array
from sameloss.suite.backend.parts import OptimizerState
from sameloss.suite.check.probe import state_keys
from sameloss.suite.check.probe.hashing import memory_of, pieces
from sameloss.torch_cases.backend import optimizer_state


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def arrays(tensor: Any) -> Iterator[Array]:
    for part in _plain(tensor):
        for piece in pieces(part):
            dense = piece.cpu().contiguous()
            yield memory_of(dense)


def numbers(tensor: Any) -> list[float]:
    return [float(x) for part in _plain(tensor) for x in part.reshape(-1).tolist()]


def weights(model: Any) -> dict[str, Any] | None:
    if not isinstance(model, torch.nn.Module):
        model = getattr(model, "submod", None)  # a pipeline stage
    if not isinstance(model, torch.nn.Module):
        return None
    found = dict(model.named_parameters())
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in getattr(module, "_non_persistent_buffers_set", ()):  # skip caches
                found[f"{prefix}.{name}".lstrip(".") + state_keys.BUFFER] = buffer
    return found


def optimizer(optimizer: Any) -> OptimizerState | None:
    if (optimizer := optimizer_state.unwrap(optimizer)) is None:
        return None
    groups, parameters = optimizer.param_groups, optimizer_state.parameters(optimizer)
    slots = [(p, *slot) for p in parameters for slot in optimizer_state.slots(optimizer, p).items()]
    steps = [value for _, name, value in slots if name == "step"]
    steps += [group["step"] for group in groups if "step" in group]
    return OptimizerState(
        parameters,
        [slot for slot in slots if slot[1] != "step"],
        [float(group["lr"]) for group in groups if group.get("lr") is not None],
        {state_keys.STEP_COUNT: {f"{float(step):.0f}" for step in steps}},
        [{k: v for k, v in g.items() if k != "params" and "lr" not in k} for g in groups],
    )


def generators() -> dict[str, bytes]:
    states = {"Torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        states["CUDA"] = torch.cuda.get_rng_state()
    return {name: memory_of(state).tobytes() for name, state in states.items()}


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
