"""Translates Paddle's names and shapes of training state to the canonical ones."""

from dataclasses import replace
from functools import partial
from typing import Any

from sameloss.common.checkpoint.formats.contents import Contents, StoredShard, StoredTensor, scalar
from sameloss.common.checkpoint.formats.views import Computed
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.models.table import Parameter
from sameloss.common.recording import state
from sameloss.common.state.regions import Region
from sameloss.common.state.slots import ACCUMULATORS, MASTER, POWERS, steps_of


def flex_key(name: str, accumulator: str | None = None) -> str:
    """The key of a parameter or its accumulator, as `AdamW.sharded_state_dict` names it."""
    return f"{name}.{accumulator}_0" if accumulator else name


def canonical(contents: Contents, manifest: Manifest) -> dict[str, StoredTensor]:
    tensors, found = contents.tensors, {}
    table = manifest.recipe.parameters | manifest.recipe.averages
    names = {key for key in tensors if not key.endswith("_0")} | set(table)
    for name in names:
        keys = {state.optimizer_key(name, slot): each for slot, each in ACCUMULATORS.items()}
        has_master = flex_key(name, MASTER) in tensors
        for key, accumulator in {
            **keys,
            state.parameter_key(name): MASTER if has_master else None,
        }.items():
            if tensor := tensors.get(flex_key(name, accumulator)):
                found[key] = _transposed(tensor) if is_transposed(table.get(name)) else tensor
                if name in table and table[name].is_token_table:
                    found[key] = _without_padding(tensor, manifest)
        powers = [tensors.get(flex_key(name, power)) for power in POWERS]
        if all(powers):
            found[state.optimizer_key(name, "step")] = scalar(partial(_steps, powers, manifest))
    return found


def is_transposed(parameter: Parameter | None) -> bool:
    """Paddle's linear layers keep their matrices as [in, out]."""
    return parameter is not None and parameter.is_linear


def _steps(powers: list[Any], manifest: Manifest) -> int:
    return steps_of(tuple(each.read().item() for each in powers), manifest.recipe.optimizer.betas)


def _transposed(tensor: StoredTensor) -> StoredTensor:
    shards = (replace(each, region=replace(each.region, transposed=True)) for each in tensor.shards)
    return StoredTensor(tensor.dtype, tensor.shape[::-1], tuple(shards))


def _without_padding(table: StoredTensor, manifest: Manifest) -> StoredTensor:
    """Drop a token table's padding rows, which flex keeps to make the TP shards equal in size."""
    rows, tp_size = manifest.recipe.model.vocabulary, manifest.layout.tp
    if not rows % tp_size or table.shape[:1] != (rows + -rows % tp_size,):
        return table
    region = Region.all_of((rows, *table.shape[1:]))
    return StoredTensor(
        table.dtype, region.shape, (StoredShard(region, Computed(lambda: table.read()[:rows])),)
    )
