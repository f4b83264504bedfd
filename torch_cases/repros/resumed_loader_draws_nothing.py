"""A resumed StatefulDataLoader draws a seed from the global generator, so later draws differ.

Seen on torchdata 0.11.0 with Torch 2.13.0, on CPU. Run:
python resumed_loader_draws_nothing.py
"""

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

for whose, generator in (("its own", torch.Generator()), ("no", None)):
    loader = StatefulDataLoader(range(4), generator=generator)
    batches = iter(loader)
    next(batches)
    state, random_state = loader.state_dict(), torch.get_rng_state()
    next(batches)
    uninterrupted = torch.rand(4)

    loader = StatefulDataLoader(range(4), generator=generator)
    loader.load_state_dict(state)
    torch.set_rng_state(random_state)
    next(iter(loader))
    what = f"Whether the draws go on after resuming a loader with {whose} generator"
    assert torch.equal(torch.rand(4), uninterrupted), f"{what}: False, expected True."
