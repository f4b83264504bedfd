"""Reproductions in DCP's Hugging Face format. A control comes first."""

from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from sameloss.suite.backend.context import RankContext
from sameloss.suite.scenarios.known import expect


def _saved_and_loaded(context: RankContext, tensor: torch.Tensor, consolidate: bool) -> Any:
    folder = str(context.folder / f"consolidate-{consolidate}")
    writer = dcp.HuggingFaceStorageWriter(
        folder, save_distributed=True, enable_consolidation=consolidate
    )
    dcp.save({"tensor": tensor}, storage_writer=writer)
    loaded = {"tensor": torch.full_like(tensor, -1)}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(folder))
    return loaded["tensor"].tolist()


def consolidation_keeps_a_scalar(context: RankContext) -> None:
    for consolidate in (False, True):
        value = _saved_and_loaded(context, torch.tensor(2.5), consolidate)
        expect(f"A 0-dim tensor, with enable_consolidation={consolidate}", value, 2.5)


def consolidation_takes_integers(context: RankContext) -> None:
    for consolidate in (False, True):
        values = _saved_and_loaded(context, torch.tensor([1, 2]), consolidate)
        expect(f"An integer tensor, with enable_consolidation={consolidate}", values, [1, 2])
