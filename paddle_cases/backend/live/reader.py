"""Puts the parts of this framework's reader together."""

from sameloss.paddle_cases.backend.live import (
    exchange,
    handover,
    hooks,
    models,
    optimizers,
    process,
    tensors,
    tracing,
)
from sameloss.paddle_cases.backend.live.adapters import (
    auto_parallel,
    fusion,
    pipeline,
    powers,
    sharding,
    tensor_parallel,
)
from sameloss.suite.live.reader import Reader

ADAPTERS = (
    pipeline.place,
    tensor_parallel.place,
    auto_parallel.place,
    sharding.stage1,
    sharding.stage1_v2,
    sharding.stage2,
    sharding.stage3,
    fusion.place,
    powers.place,
)
READER = Reader(
    "paddle",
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
