"""Hugging Face safetensors, through the flex checkpoint and the statements of an `aoa_config`."""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import paddle.distributed as dist
from paddle.distributed.flex_checkpoint.dcp import full_param

from sameloss.common.checkpoint import huggingface
from sameloss.common.models import family_of
from sameloss.common.spec.recipe import Model
from sameloss.paddle_cases.backend.training import model
from sameloss.paddle_cases.backend.training.steps import Training

INDEX = "model.safetensors.index.json"
TRANSPOSE = ', permute="[]"'


class Statement(NamedTuple):
    """One line of an `aoa_config`. A save goes from ours to theirs, and a load the other way."""

    ours: str
    theirs: str
    options: str = ""


def save(trainer: Training, folder: Path) -> None:
    spec, is_stage3 = trainer.recipe.model, trainer.context.layout.sharding == "stage3"
    if is_stage3:  # its layers hold no data between steps, so gather the parameters first
        trainer.model.get_all_parameters(convert2cpu=True)
    lines = [f"{ours} -> {theirs}{options}" for ours, theirs, options in _statements(spec)]
    # `save_state_dict` takes no `aoa_config`, and would write each shard under the tensor's name.
    wholes = dict(full_param.full_param(_sharded_weights(trainer), {"aoa_statements": lines}))
    if is_stage3:
        trainer.model.align_param_to_buffer_and_clear_slice_param()
    for pair in huggingface.pairs(spec):
        if trainer.recipe.parameters[pair.ours].is_token_table:  # leave out the padding
            wholes[pair.theirs] = wholes[pair.theirs][: spec.vocabulary].clone()
    dist.save_state_dict(wholes, str(folder), safetensors=True)
    if trainer.context.layout.world > 1:
        dist.barrier()
    if trainer.context.rank == 0:
        _write_index(folder)
        huggingface.write_config(spec, folder)


def load(trainer: Training, folder: Path) -> None:
    """Load the weights. No statement fills a token table's padding, so that stays as it is."""
    statements = reversed(list(_statements(trainer.recipe.model)))
    lines = [f"{theirs} -> {ours}{options}" for ours, theirs, options in statements]
    if is_stage3 := trainer.context.layout.sharding == "stage3":
        trainer.model.init_slice_param()
    dist.load_state_dict(
        _sharded_weights(trainer),
        str(folder),
        aoa_config={"aoa_statements": lines},
        safetensors=True,
    )
    if is_stage3:
        trainer.model.align_param_to_buffer_and_clear_slice_param()


def _sharded_weights(trainer: Training) -> dict[str, Any]:
    layers = model.canonical_layers(trainer.parallel.layers)
    return {
        name: weight
        for prefix, layer in layers
        for name, weight in layer.sharded_state_dict(prefix).items()
        if name in trainer.recipe.parameters
    }


def _statements(spec: Model) -> Iterator[Statement]:
    for ours, group in groupby(huggingface.pairs(spec), lambda pair: pair.ours):
        pairs, is_linear = list(group), family_of(spec).parameters[ours].is_linear
        parts = [ours]
        if pairs[0].rows.tolist() != list(range(family_of(spec).parameters[ours].shape[0])):
            parts, axis = [f"{ours}.{letter}" for letter in "qkv"], f"axis={int(is_linear)}"
            heads = f"num_heads={spec.heads}, num_key_value_groups={spec.key_heads}"
            yield Statement(ours, ", ".join(parts), f", fused_qkv, {heads}, {axis}")
            if len(pairs) == 1:  # GPT-2 joins the three again, one after the other
                yield Statement(", ".join(parts), pairs[0].theirs, f", {axis}")
                continue
        for part, pair in zip(parts, pairs, strict=True):
            # Paddle stores a linear layer's matrix transposed, and so does GPT-2.
            yield Statement(part, pair.theirs, TRANSPOSE if is_linear != pair.transposed else "")


def _write_index(folder: Path) -> None:
    """Tell Transformers which file has each tensor. Paddle says so only in its own metadata."""
    places = {name: file.path.name for file in huggingface.files(folder) for name in file}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=1) + "\n")
