"""Which part of each canonical tensor this rank holds."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn, optim
from torch.distributed.fsdp import FullyShardedDataParallel

from sameloss.common.optimizers.rule import STEP
from sameloss.common.recording import state
from sameloss.common.spec.recipe import AVERAGE, Recipe
from sameloss.common.state.regions import Region, Shard
from sameloss.common.state.slots import TORCH_SLOTS
from sameloss.common.state.wrappers import plain_name
from sameloss.torch_cases.backend.live.adapters import dtensor, fsdp1
from sameloss.torch_cases.backend.live.optimizers import parameters, state_or_zeros, unwrap
from sameloss.torch_cases.backend.live.tensors import is_8_bit, local


class LocalShard(NamedTuple):
    """This rank's part of a canonical tensor. `tensor` shares its memory with the live one."""

    key: str
    region: Region
    tensor: Tensor

    def shard(self) -> Shard:
        tensor = self.tensor.dequantize() if is_8_bit(self.tensor) else self.tensor
        values = tensor.numpy(force=True).reshape(self.region.shape)
        return Shard(
            self.key, self.region, values.copy() if values.ndim else values.astype("int64")
        )


class _Part(NamedTuple):
    """A canonical parameter, and how to pick it from `parameter` or a tensor shaped like that."""

    name: str
    parameter: Tensor
    region: Region
    pick: Callable[[Tensor], Tensor] = local


def training_state(
    stage: nn.Module,
    optimizers: list[optim.Optimizer],
    averages: Mapping[str, Tensor],
    recipe: Recipe,
) -> Iterator[LocalShard]:
    inner = filter(None, map(unwrap, optimizers))
    owners = {parameter: each for each in inner for parameter in parameters(each)}
    for name, parameter, region, pick in _parts(stage):
        yield LocalShard(state.parameter_key(name), region, pick(parameter))
        if name in averages:
            yield LocalShard(state.parameter_key(AVERAGE + name), region, pick(averages[name]))
        if parameter not in owners:  # it is frozen, or ZeRO gave its state to another rank
            continue
        row = recipe.parameters[name]
        held = state_or_zeros(owners[parameter], parameter, row, recipe.optimizer)
        for slot in recipe.optimizer.slots(row):
            key, tensor = state.optimizer_key(name, slot), held[TORCH_SLOTS.get(slot, slot)]
            if slot == STEP:
                yield LocalShard(key, Region.all_of(()), tensor)
            else:
                yield from _moment(key, region, pick(tensor))
    for name, buffer in stage.named_buffers():
        yield LocalShard(state.parameter_key(plain_name(name)), Region.all_of(buffer.shape), buffer)


def _moment(key: str, region: Region, tensor: Tensor) -> Iterator[LocalShard]:
    """A moment, and before it the scales and codes that it is stored as, if it has 8 bits.

    Each shard is quantized by itself or not at all, so these are named after the shard's rows.
    """
    if is_8_bit(tensor):
        rows = f"rows {region.offset[0]} to {region.offset[0] + region.box[0] - 1}"
        for name, part in (("scales", tensor.scale), ("codes", tensor.codes)):
            yield LocalShard(f"{key}/{name} of {rows}", Region.all_of(part.shape), part)
    yield LocalShard(key, region, tensor)


def gradients(stage: nn.Module) -> Iterator[LocalShard]:
    for name, parameter, region, pick in _parts(stage):
        if parameter.grad is not None:
            yield LocalShard(state.gradient_key(name), region, pick(parameter.grad))


def _parts(stage: nn.Module) -> Iterator[_Part]:
    if isinstance(stage, FullyShardedDataParallel):
        yield from _flat_parts(stage)
        return
    for name, parameter in stage.named_parameters():
        is_cut = dtensor.is_dtensor(parameter)
        region = dtensor.region_of(parameter) if is_cut else Region.all_of(parameter.shape)
        yield _Part(plain_name(name), parameter, _known(region, name))


def _flat_parts(stage: FullyShardedDataParallel) -> Iterator[_Part]:
    for path, handle in fsdp1.handles(dict(stage.named_modules())):
        for part in fsdp1.parts_of(handle.flat_param, path):
            region = _known(part.region, part.key.name)
            pick = _range(part.start, region.size) if part.owner is handle.flat_param else local
            yield _Part(part.key.name, part.owner, region, pick)


def _known(region: Region | None, name: str) -> Region:
    if region is None:
        raise ValueError(f"nothing says where this rank's shard of {name} lies")
    return region


def _range(start: int, size: int) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor.detach()[start : start + size]
