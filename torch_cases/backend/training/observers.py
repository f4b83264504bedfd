"""Watches what really runs. A feature that is silently off would still give the right numbers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.recipe import Recipe
from sameloss.torch_cases.backend.training.model import blocks_of

TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def observe(stage: nn.Module, recipe: Recipe, layout: Layout, facts: dict[str, str]) -> None:
    block, names = next(iter(blocks_of(stage).values())), {t: name for name, t in TYPES.items()}

    def note_recomputation(*_: object) -> None:
        if torch._C._current_graph_task_id() >= 0:  # within a backward pass
            facts["backward pass"] = "one that recomputes"

    def note_precision(_layer: object, _inputs: object, output: torch.Tensor) -> None:
        facts["precision"] = names.get(output.dtype, "fp32")

    def note_length(_block: object, inputs: tuple[torch.Tensor, ...]) -> None:
        facts["length between blocks"] = str(inputs[0].shape[1])

    if recipe.recompute:
        facts["backward pass"] = "a plain one"
        block.qkv.register_forward_pre_hook(torch.compiler.disable(note_recomputation))
    if recipe.precision != "fp32":
        block.qkv.register_forward_hook(note_precision)
    if layout.sequence_parts > 1:
        block.register_forward_pre_hook(note_length)


def observed_compiler(name: str, facts: dict[str, str]) -> Callable[..., Any]:
    """One of Torch's compiler backends. A graph that it made leaves a fact when it runs."""

    def compiler(graph: Any, inputs: Any) -> Callable[..., Any]:
        compiled = torch._dynamo.lookup_backend(name)(graph, inputs)

        def run(*arguments: Any) -> Any:
            facts["forward pass"] = "a compiled one"
            return compiled(*arguments)

        return run

    return compiler
