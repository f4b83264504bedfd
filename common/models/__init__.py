"""The model families. Each is one file, with a table of parameters and a reference forward pass.

The backends have a file of the same name for each, in their `families` folders.
"""

import functools
import math

from sameloss.common.arrays import Shape, Tensors, generator
from sameloss.common.models.bloom import Bloom
from sameloss.common.models.decoder import Decoder
from sameloss.common.models.gpt import Gpt
from sameloss.common.models.moe import Moe
from sameloss.common.models.qwen2 import Qwen2
from sameloss.common.models.table import Sizes

FAMILIES: dict[str, type[Decoder]] = {"gpt": Gpt, "bloom": Bloom, "qwen2": Qwen2, "moe": Moe}


@functools.lru_cache(maxsize=64)
def family_of(model: Sizes) -> Decoder:
    return FAMILIES[model.family](model)


def parameter_shapes(model: Sizes) -> dict[str, Shape]:
    return {name: each.shape for name, each in family_of(model).parameters.items()}


def parameter_count(model: Sizes) -> int:
    return sum(map(math.prod, parameter_shapes(model).values()))


def initial_weights(model: Sizes, seed: int) -> Tensors:
    family, random = family_of(model), generator(seed, "weights")
    return {
        name: family.initial_values(parameter, random).astype("float32")
        for name, parameter in family.parameters.items()
    }
