"""Reproductions in torchdata's loader. A control comes first."""

from typing import Any

import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from sameloss.suite.backend.context import RankContext
from sameloss.suite.scenarios.known import expect


def resumed_loader_draws_nothing(_context: RankContext) -> None:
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
    def build() -> Any:
        return StatefulDataLoader(range(4), sampler=StatefulDistributedSampler(range(4), 1, 0))

    for epoch in (0, 1):
        loader, resumed = build(), build()
        for _ in range(epoch):
            list(loader)
        iter(loader)
        resumed.load_state_dict(loader.state_dict())
        expect(f"Batches after a resume at the start of epoch {epoch}", len(list(resumed)), 4)
