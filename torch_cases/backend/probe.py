"""Reading Torch's objects. Never through `state_dict`, which under FSDP is a collective."""

from collections.abc import Iterator
from typing import Any

from sameloss.common.arrays import Array
from sameloss.suite.backend.probe import OptimizerState
from sameloss.suite.check.probe import state_keys
from sameloss.suite.check.probe.hashing import memory_of, pieces


class TorchReader:
    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, self._torch.Tensor)

    def arrays(self, tensor: Any) -> Iterator[Array]:
        for part in self._plain(tensor):
            for piece in pieces(part):
                dense = piece.cpu().contiguous()
                yield memory_of(dense)

    def numbers(self, tensor: Any) -> list[float]:
        return [float(x) for part in self._plain(tensor) for x in part.reshape(-1).tolist()]

    def weights(self, model: Any) -> dict[str, Any] | None:
        if not isinstance(model, self._torch.nn.Module):
            model = getattr(model, "submod", None)  # a pipeline stage
        if not isinstance(model, self._torch.nn.Module):
            return None
        found = dict(model.named_parameters())
        for prefix, module in model.named_modules():
            for name, buffer in module.named_buffers(recurse=False):
                if name not in getattr(module, "_non_persistent_buffers_set", ()):  # a cache
                    found[f"{prefix}.{name}".lstrip(".") + state_keys.BUFFER] = buffer
        return found

    def optimizer(self, optimizer: Any) -> OptimizerState | None:
        # Accelerate, Lightning, DeepSpeed and ZeroRedundancyOptimizer wrap the one with the state.
        for wrapped in ("optimizer", "optim"):
            inner = getattr(optimizer, wrapped, None)
            if inner is not optimizer and hasattr(inner, "param_groups"):
                return self.optimizer(inner)
        if not isinstance(optimizer, self._torch.optim.Optimizer):
            return None
        groups = optimizer.param_groups
        parameters = [parameter for group in groups for parameter in group["params"]]
        slots = [(p, *slot) for p in parameters for slot in optimizer.state.get(p, {}).items()]
        steps = [value for _, name, value in slots if name == "step"]
        steps += [group["step"] for group in groups if "step" in group]
        return OptimizerState(
            parameters,
            [slot for slot in slots if slot[1] != "step"],
            [float(group["lr"]) for group in groups if group.get("lr") is not None],
            {state_keys.STEP_COUNT: {f"{float(step):.0f}" for step in steps}},
            [{k: v for k, v in g.items() if k != "params" and "lr" not in k} for g in groups],
        )

    def generators(self) -> dict[str, bytes]:
        states = {"Torch": self._torch.get_rng_state()}
        if self._torch.cuda.is_initialized():
            states["CUDA"] = self._torch.cuda.get_rng_state()
        return {name: memory_of(state).tobytes() for name, state in states.items()}

    def place(self) -> tuple[int, int] | None:
        distributed = self._torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return None

    def _plain(self, tensor: Any) -> Iterator[Any]:
        """The dense tensors that hold this rank's values."""
        if self._torch.nn.parameter.is_lazy(tensor):
            return
        if hasattr(tensor, "__tensor_flatten__"):  # DTensor, and quantized subclasses
            for name in tensor.__tensor_flatten__()[0]:
                if self.is_tensor(inner := getattr(tensor, name)):
                    yield from self._plain(inner)
        elif tensor.layout != self._torch.strided:
            sparse = tensor.detach().to_sparse_coo().coalesce()
            yield from (sparse.indices(), sparse.values())
        elif tensor.untyped_storage().data_ptr():  # not on the meta device, nor freed by FSDP
            yield tensor.detach()
