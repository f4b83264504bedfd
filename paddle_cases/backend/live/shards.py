"""Which part of each canonical tensor this rank holds."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor, nn

from sameloss.common.arrays import Array
from sameloss.common.optimizers.rule import STEP
from sameloss.common.recording import state
from sameloss.common.spec.recipe import Recipe
from sameloss.common.state.regions import Region, Shard
from sameloss.common.state.slots import ACCUMULATORS, MASTER, POWERS, powers_after, steps_of
from sameloss.paddle_cases.backend.live import optimizers
from sameloss.paddle_cases.backend.live.adapters import auto_parallel
from sameloss.paddle_cases.backend.live.adapters.sharding import without_padding
from sameloss.suite.backend.context import RankContext

Layers = Iterable[tuple[str, nn.Layer]]  # each with the prefix of its canonical names


class LocalShard(NamedTuple):
    """A live tensor. Its first elements are `region`, and the rest, if any, is padding."""

    region: Region
    tensor: Tensor

    def read(self) -> Array:
        values = self.tensor.astype("float32").numpy().reshape(-1)
        return np.asarray(values[: self.region.size].reshape(self.region.shape))

    def write(self, values: Array) -> None:
        padded = np.zeros(self.tensor.shape, np.float32)
        padded.reshape(-1)[: values.size] = values.reshape(-1)
        with paddle.no_grad():  # in place: under sharding the tensor is a view of a buffer
            paddle.assign(paddle.to_tensor(padded).astype(self.tensor.dtype), self.tensor)


def _step_count(held: Mapping[str, LocalShard], betas: tuple[float, float]) -> int:
    return steps_of(tuple(held[power].tensor.item() for power in POWERS), betas)


class LocalShards:
    def __init__(self, layers: Layers, context: RankContext, recipe: Recipe) -> None:
        self.context, self.spec = context, recipe.optimizer
        self.parameters: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        for prefix, layer in layers:
            self.parameters |= {prefix + name: each for name, each in layer.named_parameters()}
            self.buffers |= {prefix + name: each for name, each in layer.named_buffers()}
        # Under stage 1 V2, the range of each flattened parameter that this rank steps on.
        self.ranges: dict[str, tuple[int, int]] = {}
        self._names = {parameter.name: name for name, parameter in self.parameters.items()}
        self._table, self._regions = recipe.parameters, {}
        for name, parameter in (self.parameters | self.buffers).items():
            shape, transposed = self._table[name].shape, self._table[name].is_linear
            region = Region.all_of(shape[::-1] if transposed else shape, transposed)
            if self._table[name].is_expert:
                # fleet splits them over the ranks that are next to each other.
                parts = shape[0] // parameter.shape[0]
                region = region.chunk(0, context.rank % parts, parts)
            elif getattr(parameter, "is_distributed", False):
                region = region.chunk(parameter.split_axis, context.tp_rank, context.layout.tp)
            self._regions[name] = region

    def weight(self, name: str) -> LocalShard:
        """This rank's part of a parameter. Under stage 3 it is a flat slice, in `fw_storage`."""
        parameter, region = self.parameters[name], self._regions[name]
        if getattr(parameter, "fw_storage", None) is None:
            return LocalShard(region, parameter)
        size, dp_rank = parameter.fw_storage.shape[0], self.context.dp_rank
        flat = without_padding(dp_rank * size, (dp_rank + 1) * size, region.size)
        return LocalShard(replace(region, flat=flat), parameter.fw_storage)

    def buffer(self, name: str) -> LocalShard:
        return LocalShard(self._regions[name], self.buffers[name])

    def _stepped(self, name: str) -> Region:
        """The part of a parameter for which this rank has a gradient and optimizer state."""
        region = self.weight(name).region
        if flat := self.ranges.get(self.parameters[name].name):
            return replace(region, flat=without_padding(*flat, region.size))
        return region

    def unrounded(self, inner: Any, name: str) -> LocalShard | None:
        """This rank's fp32 values: in mixed precision the master, which only its owner has."""
        weight = self.weight(name)
        if weight.tensor.dtype == paddle.float32:
            return weight
        return self.accumulators(inner, name).get(MASTER)

    def accumulators(self, inner: Any, name: str) -> dict[str, LocalShard]:
        """A parameter's optimizer state, by Paddle's names. It is empty if another rank has it."""
        stepped, found = self._stepped(name), {}
        master, accumulators = optimizers.slots(inner, self.parameters[name])
        if master is not None:
            found[MASTER] = LocalShard(stepped, master)
        for accumulator, tensor in accumulators.items():
            region = Region.all_of([1]) if accumulator in POWERS else stepped
            found[accumulator] = LocalShard(region, tensor)
        return found

    def of(self, inner: Any, name: str) -> dict[str | None, LocalShard]:
        """The parameter itself, under None, and its accumulators."""
        return dict([(None, self.weight(name)), *self.accumulators(inner, name).items()])

    def shards(self, inner: Any) -> Iterator[Shard]:
        for name in self.buffers:
            yield Shard(state.parameter_key(name), self._regions[name], self.buffer(name).read())
        for name in self.parameters:
            held = self.accumulators(inner, name)
            tensors = {
                state.optimizer_key(name, s): held.get(ACCUMULATORS[s])
                for s in self.spec.rule.slots(self._table[name])
                if s != STEP
            }
            tensors[state.parameter_key(name)] = self.unrounded(inner, name)
            yield from (
                Shard(key, each.region, each.read()) for key, each in tensors.items() if each
            )
            # V2 saves no count for a slice that is all padding.
            is_padding = self.ranges and not self._stepped(name).size
            if POWERS[0] in held and not is_padding:
                steps = _step_count(held, self.spec.betas)
                yield Shard.whole(state.optimizer_key(name, "step"), steps)

    def restore(self, inner: Any, saved: Mapping[str, Array]) -> None:
        keys = set(saved)
        for name in self.buffers:
            if state.parameter_key(name) in keys:
                self.buffer(name).write(saved[state.parameter_key(name)])
        for name in self.parameters:
            held = self.accumulators(inner, name)
            targets = [
                (state.parameter_key(name), each) for each in (self.weight(name), held.get(MASTER))
            ]
            targets += [
                (state.optimizer_key(name, s), held.get(a)) for s, a in ACCUMULATORS.items()
            ]
            for key, target in targets:
                if target and key in keys:
                    target.write(target.region.cut(saved[key]))
            key = state.optimizer_key(name, "step")
            if key in keys and POWERS[0] in held:
                self._set_step_count(held, int(saved[key]))

    def clear_state(self, inner: Any, name: str) -> None:
        """Put a parameter's optimizer state back to where it is before the first step."""
        held = self.accumulators(inner, name)
        for accumulator in held.keys() & ACCUMULATORS.values():
            held[accumulator].write(np.zeros(0))
        if POWERS[0] in held:
            self._set_step_count(held, 0)

    def change_betas(self, inner: Any, old: tuple[float, float]) -> None:
        """Recompute the powers of beta, which encode the step count and were saved with `old`."""
        for name in self.parameters:
            if POWERS[0] in (held := self.accumulators(inner, name)):
                self._set_step_count(held, _step_count(held, old))

    def _set_step_count(self, held: Mapping[str, LocalShard], steps: int) -> None:
        for name, power in zip(POWERS, powers_after(steps, self.spec.betas), strict=True):
            held[name].write(np.array([power]))

    def gradients(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[Shard]:
        for parameter, gradient in pairs:
            name = self._names[parameter.name.removeprefix("slice@")]
            region = self._stepped(name)
            yield Shard(state.gradient_key(name), region, LocalShard(region, gradient).read())


class DistributedShards(LocalShards):
    """A rank's parts under auto-parallel, where each tensor's placements say which it holds."""

    def weight(self, name: str) -> LocalShard:
        return self._local(name, self.parameters[name])

    def accumulators(self, inner: Any, name: str) -> dict[str, LocalShard]:
        """A parameter's optimizer state, whose placements under sharding are not its own."""
        found = optimizers.slots(inner, self.parameters[name]).accumulators
        return {key: self._local(name, tensor) for key, tensor in found.items()}

    def gradients(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[Shard]:
        for parameter, gradient in pairs:
            name = self._names[parameter.name]
            local = self._local(name, summed(gradient))
            yield Shard(state.gradient_key(name), local.region, local.read())

    def _local(self, name: str, tensor: Tensor) -> LocalShard:
        is_matrix = tensor.ndim == 2  # and not a power of beta
        transposed = is_matrix and self._table[name].is_linear
        if not tensor.is_dist():
            return LocalShard(Region.all_of(tensor.shape, transposed), tensor)
        region = auto_parallel.region_of(tensor, transposed)
        local = tensor._local_value()
        if tuple(local.shape) != region.box:
            raise ValueError(f"a shard of {name} has shape {local.shape}, not {list(region.box)}")
        return LocalShard(region, local)


def summed(tensor: Tensor) -> Tensor:
    """Do, in a copy, the sum over ranks that Paddle puts off until it is needed."""
    placements = [dist.Replicate() if each.is_partial() else each for each in tensor.placements]
    return dist.reshard(tensor, tensor.process_mesh, placements)
