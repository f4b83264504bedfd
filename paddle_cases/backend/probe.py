"""Reading Paddle's objects. Never through `state_dict`, which under sharding is a collective."""

from collections.abc import Iterator
from typing import Any

from sameloss.common.arrays import Array
from sameloss.suite.backend.probe import OptimizerState
from sameloss.suite.check.probe import state_keys
from sameloss.suite.check.probe.hashing import memory_of, pieces


class PaddleReader:
    def __init__(self, paddle: Any) -> None:
        self._paddle = paddle

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, self._paddle.Tensor)

    def arrays(self, tensor: Any) -> Iterator[Array]:
        for part in self._plain(tensor):
            for piece in pieces(part):
                dense = piece if piece.place.is_cpu_place() else piece.cpu()
                if dense.is_contiguous():
                    yield memory_of(dense)
                else:  # `contiguous()` would change the tensor that it is called on
                    yield dense.numpy().reshape(-1).view(f"u{min(dense.element_size(), 8)}")

    def numbers(self, tensor: Any) -> list[float]:
        return [
            float(x) for part in self._plain(tensor) for x in part.astype("float64").numpy().flat
        ]

    def weights(self, model: Any) -> dict[str, Any] | None:
        if not isinstance(model, self._paddle.nn.Layer):
            return None
        found = dict(model.named_parameters())
        for prefix, layer in model.named_sublayers(include_self=True):
            for name, buffer in layer.named_buffers(include_sublayers=False):
                if name not in layer._non_persistable_buffer_names_set:  # a cache
                    found[f"{prefix}.{name}".lstrip(".") + state_keys.BUFFER] = buffer
        # Paddle keeps a batch norm's statistics as parameters.
        return {
            name + state_keys.BUFFER * name.endswith(("._mean", "._variance")): tensor
            for name, tensor in found.items()
        }

    def optimizer(self, optimizer: Any) -> OptimizerState | None:
        for wrapped in ("_inner_opt", "_optim"):  # fleet's wrappers, and group sharding's
            if (inner := getattr(optimizer, "__dict__", {}).get(wrapped)) is not None:
                return self.optimizer(inner)
        if not isinstance(optimizer, self._paddle.optimizer.Optimizer):
            return None
        parameters = [
            parameter
            for entry in optimizer._parameter_list or ()
            for parameter in (entry["params"] if isinstance(entry, dict) else [entry])
        ]
        slots, powers = [], set()
        # State is filed under automatic names, which need not be the same in another process.
        for parameter in parameters:
            owner = getattr(parameter, "fw_storage", parameter).name
            if (master := getattr(optimizer, "_master_weights", {}).get(owner)) is not None:
                slots.append((parameter, "master", master))
                owner = master.name
            for name, tensors in optimizer._accumulators.items():
                if owner in tensors:
                    slots.append((parameter, name, tensors[owner]))
                    if name == "beta2_pow_acc":
                        powers.add(f"{tensors[owner].item():.5g}")
        return OptimizerState(
            parameters, slots, [optimizer.get_lr()], {state_keys.BETA_POWER: powers}
        )

    def generators(self) -> dict[str, bytes]:
        states = {"Paddle": self._paddle.get_rng_state("cpu")[0]}
        kind, _, index = self._paddle.get_device().partition(":")
        if kind == "gpu":
            generator = self._paddle.base.core.default_cuda_generator(int(index))
            states["Paddle CUDA"] = generator.get_state()
        return {name: _bits(state) for name, state in states.items()}

    def place(self) -> tuple[int, int] | None:
        distributed = self._paddle.distributed
        if distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return None

    def _plain(self, tensor: Any) -> Iterator[Any]:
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
