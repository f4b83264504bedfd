"""Forming the process group: gloo on CPU, and a device's own collectives, such as NCCL."""

import torch.distributed as dist

from sameloss.suite.worker.place import Place
from sameloss.torch_cases import device

ON_CPU = "gloo"


def join(place: Place) -> str:
    device.prepare(place)
    world = place.layout.world
    store = dist.FileStore(str(place.folder / "rendezvous" / "store"), world)
    own = place.device
    # A job on devices needs gloo too, for the distributed checkpoint's background saves.
    backend = "gloo" if own.is_cpu else f"cpu:gloo,{own.type}:{own.collectives}"
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=world)
    return own.collectives
