"""torchao's float8 layers and 8-bit AdamW, and the facts that show that they really ran.

torchao is optional and slow to import, so only a rank that uses it imports it.
"""

import os
from dataclasses import replace
from typing import Any

import torch
from torch import nn, optim
from torch.overrides import TorchFunctionMode

from sameloss.common.spec.recipe import Recipe
from sameloss.suite.backend.context import RankContext
from sameloss.suite.worker.workarounds import unproven
from sameloss.torch_cases.backend.live.tensors import is_8_bit, local

FIRST_CAPABILITY = (8, 9)  # of the NVIDIA GPUs that multiply in float8
ALIGNMENT = 16  # their kernels take only sizes that are multiples of this


def convert_to_float8(
    stage: nn.Module, recipe: Recipe, context: RankContext, facts: dict[str, str]
) -> None:
    """Have the stage's linear layers multiply in float8. Their weights keep their type."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    tokens = recipe.data.batch * recipe.model.length
    tokens //= context.layout.dp * recipe.data.micro_batches(context.layout.dp)
    sizes = [tokens, *(size for layer in _linear_layers(stage) for size in layer.weight.shape)]
    emulate = not _has_kernels(context) or any(size % ALIGNMENT for size in sizes)
    if emulate:
        unproven("float8's matrix kernels, since torchao emulates them in fp32")
    config = replace(Float8LinearConfig.from_recipe_name(recipe.float8), emulate=emulate)
    convert_to_float8_training(stage, config=config)
    products: set[str] = set()
    for layer in _linear_layers(stage):
        _ProductWatch(layer, products, facts)


def _linear_layers(stage: nn.Module) -> list[nn.Linear]:
    return [module for module in stage.modules() if isinstance(module, nn.Linear)]


def _has_kernels(context: RankContext) -> bool:
    is_nvidia = context.device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability() >= FIRST_CAPABILITY


class _ProductWatch(TorchFunctionMode):
    """Notes what a layer multiplies in its first forward pass. The layers share `products`."""

    def __init__(self, layer: nn.Module, products: set[str], facts: dict[str, str]) -> None:
        super().__init__()
        self._products, self._facts, self._product = products, facts, "a plain one"
        self._hooks = (
            layer.register_forward_pre_hook(self._start),
            layer.register_forward_hook(self._stop, always_call=True),
        )

    def __torch_function__(
        self, function: Any, _types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is torch.mm and all(map(_is_float8, arguments)):
            by_row = any(operand._axiswise_dim is not None for operand in arguments)
            self._product = "rowwise float8" if by_row else "tensorwise float8"
        return function(*arguments, **options or {})

    def _start(self, *_: object) -> None:
        self.__enter__()

    def _stop(self, *_: object) -> None:
        self.__exit__(None, None, None)
        for hook in self._hooks:
            hook.remove()
        self._products.add(self._product)
        self._facts["matrix product"] = " or ".join(sorted(self._products))


def _is_float8(operand: Any) -> bool:
    values = getattr(operand, "_data", operand)
    return bool(values.is_floating_point() and values.element_size() == 1)


def adamw_8bit() -> Any:
    """torchao's class. It would compile an update for each shape, which here runs eagerly."""
    from torchao.optim import AdamW8bit

    unproven("the compiled update of AdamW8bit, since it runs eagerly")
    # Under `set_stance("force_eager")`, each step would still spend seconds in `torch.compile`.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    return AdamW8bit


def observe_state(optimizers: list[optim.Optimizer], facts: dict[str, str]) -> None:
    """Leave a fact once an update has stored a moment in 8 bits."""

    def note(optimizer: optim.Optimizer, *_: object) -> None:
        moments = (local(slots["exp_avg"]) for slots in optimizer.state.values())
        if any(map(is_8_bit, moments)):
            facts["optimizer"] = "one with 8-bit state"

    facts["optimizer"] = "one with fp32 state"
    for optimizer in optimizers:
        optimizer.register_step_post_hook(note)
