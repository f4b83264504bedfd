"""Puts the parts of this framework's reader together."""

from sameloss.suite.live.reader import Reader
from sameloss.torch_cases.backend.live import (
    exchange,
    handover,
    hooks,
    models,
    optimizers,
    process,
    tensors,
    tracing,
)
from sameloss.torch_cases.backend.live.adapters import (
    deepspeed,
    dtensor,
    fsdp1,
    fsdp2,
    megatron,
    pipelining,
)

# A master copy is placed after its parameter has got its region and its name.
ADAPTERS = [each.place for each in (fsdp2, dtensor, fsdp1, pipelining, megatron, deepspeed)]
READER = Reader(
    "torch",
    tensors,
    models,
    optimizers,
    process,
    hooks,
    tracing,
    handover,
    exchange.Exchange,
    ADAPTERS,
)
