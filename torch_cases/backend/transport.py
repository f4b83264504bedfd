"""Forming the process group: gloo on CPU, and a device's own collectives, such as NCCL."""

import torch.distributed as dist

from sameloss.suite.backend.context import RankContext
from sameloss.torch_cases.backend import device

ON_CPU = "gloo"


def join(context: RankContext) -> str:
    device.prepare(context)
    world = context.layout.world
    store = dist.FileStore(str(context.folder / "rendezvous" / "store"), world)
    own = context.device
    # A job on devices needs gloo too, for the distributed checkpoint's background saves.
    backend = "gloo" if own.is_cpu else f"cpu:gloo,{own.type}:{own.collectives}"
    dist.init_process_group(backend, store=store, rank=context.rank, world_size=world)
    return own.collectives
