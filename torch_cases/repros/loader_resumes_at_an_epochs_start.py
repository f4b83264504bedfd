"""A StatefulDataLoader that is saved before a later epoch's first batch skips that whole epoch.

Seen on torchdata 0.11.0 with Torch 2.13.0, on CPU. Run:
python loader_resumes_at_an_epochs_start.py
"""

from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler


def build():
    return StatefulDataLoader(range(4), sampler=StatefulDistributedSampler(range(4), 1, 0))


for epoch in (0, 1):
    loader, resumed = build(), build()
    for _ in range(epoch):
        list(loader)
    iter(loader)
    resumed.load_state_dict(loader.state_dict())
    count = len(list(resumed))
    assert count == 4, f"Batches after a resume at the start of epoch {epoch}: {count}, expected 4."
