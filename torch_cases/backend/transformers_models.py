"""Builds our model families as Transformers' own classes, from our weights or from an export."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers

from sameloss.common.arrays import Array, Tensors
from sameloss.common.checkpoint import huggingface
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.checkpoint.store import Store
from sameloss.common.data import Sampler
from sameloss.common.models import parameter_shapes
from sameloss.common.recording.journal import Journal
from sameloss.common.spec.recipe import Model
from sameloss.common.state.regions import Shard
from sameloss.suite.backend.context import RankContext
from sameloss.suite.scenarios.known import expect


def counterpart(model: Model, weights: Tensors) -> Any:
    """Build the matching Transformers model, in evaluation mode and in the dtype of `weights`."""
    tensors = {name: torch.tensor(values) for name, values in to_theirs(model, weights).items()}
    config = transformers.AutoConfig.for_model(**huggingface.config(model))
    network = transformers.AutoModelForCausalLM.from_config(config)
    network.to(next(iter(tensors.values())).dtype)
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            parameter.copy_(tensors[name])
    return network.eval()


def to_theirs(model: Model, tensors: Tensors) -> Tensors:
    """Weights or their gradients, as Transformers names and lays them out."""
    return {
        theirs: tensors[ours][rows].T if transposed else tensors[ours][rows]
        for theirs, ours, rows, transposed in huggingface.pairs(model)
    }


def to_ours(model: Model, tensors: Mapping[str, Array]) -> Tensors:
    shapes = parameter_shapes(model)
    weights = {name: np.empty(shape, np.float32) for name, shape in shapes.items()}
    for theirs, ours, rows, transposed in huggingface.pairs(model):
        # Only the first rows, if their position table is longer than ours.
        weights[ours][rows] = (tensors[theirs].T if transposed else tensors[theirs])[: len(rows)]
    return weights


def evaluate_export(context: RankContext) -> None:
    """Load the latest export with `from_pretrained`, and record its logits as `Evaluate` does."""
    folder = Store(context.folder / "checkpoints").latest()
    manifest = Manifest.read(folder)
    network, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, local_files_only=True, output_loading_info=True
    )
    for kind in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        expect(f"The {kind} of from_pretrained", sorted(report[kind]), [])
    with torch.no_grad():
        logits = network(torch.tensor(Sampler(manifest.recipe).held_out.tokens)).logits
    shards = [Shard.whole("logits", logits.numpy())]
    Journal(context.folder, context.rank).record("logits", shards, step=manifest.step)
