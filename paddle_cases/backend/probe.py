"""Reads a user's Paddle objects for `sameloss check`, with no collective and no change to them."""

from collections.abc import Iterator
from typing import Any

import paddle

from sameloss.common.arrays import Array
from sameloss.paddle_cases.backend import optimizer_state
from sameloss.suite.backend.parts import OptimizerState
from sameloss.suite.check.probe import state_keys
from sameloss.suite.check.probe.hashing import memory_of, pieces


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


def weights(model: Any) -> dict[str, Any] | None:
    if not isinstance(model, paddle.nn.Layer):
        return None
    found = dict(model.named_parameters())
    for prefix, layer in model.named_sublayers(include_self=True):
        for name, buffer in layer.named_buffers(include_sublayers=False):
            if name not in layer._non_persistable_buffer_names_set:  # skip caches
                found[f"{prefix}.{name}".lstrip(".") + state_keys.BUFFER] = buffer
    # Paddle keeps a batch norm's statistics as parameters.
    return {
        name + state_keys.BUFFER * name.endswith(("._mean", "._variance")): tensor
        for name, tensor in found.items()
    }


def optimizer(optimizer: Any) -> OptimizerState | None:
    if (optimizer := optimizer_state.unwrap(optimizer)) is None:
        return None
    parameters, slots = optimizer_state.parameters(optimizer), []
    for parameter in parameters:
        master, accumulators = optimizer_state.slots(optimizer, parameter)
        slots += [] if master is None else [(parameter, "master", master)]
        slots += [(parameter, name, tensor) for name, tensor in accumulators.items()]
    powers = {f"{tensor.item():.5g}" for _, name, tensor in slots if name == "beta2_pow_acc"}
    return OptimizerState(parameters, slots, [optimizer.get_lr()], {state_keys.BETA_POWER: powers})


def generators() -> dict[str, bytes]:
    states = {"Paddle": paddle.get_rng_state("cpu")[0]}
    kind, _, index = paddle.get_device().partition(":")
    if kind == "gpu":
        generator = paddle.base.core.default_cuda_generator(int(index))
        states["Paddle CUDA"] = generator.get_state()
    return {name: _bits(state) for name, state in states.items()}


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
