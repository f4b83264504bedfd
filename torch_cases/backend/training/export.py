"""Hugging Face safetensors, through DCP's `HuggingFaceStorageWriter` and its reader.

A tensor that only changes its name stays sharded, and DCP joins or cuts it. DCP cannot regroup
rows or transpose, so a tensor that needs that is whole on its way in and out.
"""

from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from sameloss.common.checkpoint import huggingface
from sameloss.common.checkpoint.huggingface import Pair
from sameloss.torch_cases.backend.training import checkpoint, tensor_parallel
from sameloss.torch_cases.backend.training.steps import Training


def save(trainer: Training, folder: Path) -> None:
    state, exported = checkpoint.collect_model(trainer), {}
    for pair in _held(trainer, state):
        tensor = state[pair.ours]
        if not _only_renames(pair, tensor):
            rows = tensor_parallel.whole(tensor)[pair.rows.tolist()]
            tensor = rows.T.contiguous() if pair.transposed else rows
        exported[pair.theirs] = tensor
    writer = dcp.HuggingFaceStorageWriter(
        str(folder), save_distributed=True, enable_consolidation=True
    )
    dcp.save(exported, storage_writer=writer)
    if trainer.context.rank == 0:
        huggingface.write_config(trainer.recipe.model, folder)


def load(trainer: Training, folder: Path) -> None:
    state, shapes = checkpoint.collect_model(trainer), huggingface.shapes(trainer.recipe.model)
    pairs = _held(trainer, state)
    rearranged = [pair for pair in pairs if not _only_renames(pair, state[pair.ours])]
    loaded = {pair.theirs: state[pair.ours] for pair in pairs}
    loaded |= {pair.theirs: torch.zeros(shapes[pair.theirs]) for pair in rearranged}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    wholes = {pair.ours: torch.zeros(state[pair.ours].shape) for pair in rearranged}
    for theirs, ours, rows, transposed in rearranged:
        wholes[ours][rows.tolist()] = loaded[theirs].T if transposed else loaded[theirs]
    state |= {name: _laid_out(whole, state[name]) for name, whole in wholes.items()}
    checkpoint.load_model(trainer, state)


def _held(trainer: Training, state: dict[str, Tensor]) -> list[Pair]:
    return [pair for pair in huggingface.pairs(trainer.recipe.model) if pair.ours in state]


def _only_renames(pair: Pair, tensor: Tensor) -> bool:
    return not pair.transposed and np.array_equal(pair.rows, np.arange(tensor.shape[0]))


def _laid_out(whole: Tensor, like: Tensor) -> Tensor:
    if not isinstance(like, DTensor):
        return whole
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
