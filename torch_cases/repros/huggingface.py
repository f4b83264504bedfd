"""Reproductions in DCP's Hugging Face format, and in torchdata. A control comes first."""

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


def resumed_loader_draws_nothing(_context: RankContext) -> None:
    from torchdata.stateful_dataloader import StatefulDataLoader

    for generator in (torch.Generator(), None):
        loader = StatefulDataLoader(range(4), generator=generator)
        batches = iter(loader)
        next(batches)
        state, random_state = loader.state_dict(), torch.get_rng_state()
        next(batches)
        uninterrupted = torch.rand(4).tolist()

        loader = StatefulDataLoader(range(4), generator=generator)
        loader.load_state_dict(state)
        torch.set_rng_state(random_state)
        next(iter(loader))
        same, whose = torch.rand(4).tolist() == uninterrupted, "its own" if generator else "no"
        expect(
            f"Whether the draws go on after resuming a loader with {whose} generator", same, True
        )


def loader_resumes_at_an_epochs_start(_context: RankContext) -> None:
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    def build() -> Any:
        return StatefulDataLoader(range(4), sampler=StatefulDistributedSampler(range(4), 1, 0))

    for epoch in (0, 1):
        loader, resumed = build(), build()
        for _ in range(epoch):
            list(loader)
        iter(loader)
        resumed.load_state_dict(loader.state_dict())
        expect(f"Batches after a resume at the start of epoch {epoch}", len(list(resumed)), 4)
