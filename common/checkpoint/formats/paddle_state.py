"""Translates Paddle's names and shapes of training state to the canonical ones."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.formats.arrays import Computed
from sameloss.common.checkpoint.formats.contents import Contents, StoredShard, StoredTensor, scalar
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.models.table import Parameter
from sameloss.common.recording import state
from sameloss.common.recording.shards import Region

ACCUMULATORS = {"exp_avg": "moment1", "exp_avg_sq": "moment2", "momentum": "velocity"}
POWERS = ("beta1_pow_acc", "beta2_pow_acc")
MASTER = "w"


def flex_key(name: str, accumulator: str | None = None) -> str:
    """The key of a parameter or its accumulator, as `AdamW.sharded_state_dict` names it."""
    return f"{name}.{accumulator}_0" if accumulator else name


def power_after(steps: int, beta: float) -> Array:
    """What Paddle stores instead of a step count: beta ** (steps + 1), rounded at each step."""
    return np.cumprod(np.full(steps + 1, beta, np.float32))[-1:]


def steps_of(powers: list[float], betas: tuple[float, float]) -> int:
    """Recover the step count from the powers of beta. Return -1 if no count gives them."""
    power, beta = max(zip(powers, betas, strict=True))  # the one that underflows later
    if not 0 < power <= 1:
        return -1
    steps = max(0, round(math.log(power) / math.log(np.float32(beta))) - 1)
    exact = (float(power_after(steps, each)[0]) for each in betas)
    agree = all(
        math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-30) for a, b in zip(powers, exact, strict=True)
    )
    return steps if agree else -1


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
    return steps_of([power.read().item() for power in powers], manifest.recipe.optimizer.betas)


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
