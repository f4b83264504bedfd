"""Forming the process group: gloo on CPU, NCCL on GPUs."""

import torch.distributed as dist

from sameloss.suite.worker.place import Place
from sameloss.torch_cases import device

ON_CPU = "gloo"


def join(place: Place) -> str:
    device.prepare(place)
    world = place.layout.world
    store = dist.FileStore(str(place.folder / "rendezvous" / "store"), world)
    # A GPU job needs gloo too, for the distributed checkpoint's background saves.
    backend = "gloo" if place.gpu is None else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=world)
    return ON_CPU if place.gpu is None else "nccl"
