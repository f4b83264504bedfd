"""Dropout on tensors that TP ranks do not share, from fleet's tracker of random states."""

from typing import Any

from paddle import Tensor
from paddle.distributed.fleet.layers.mpu.random import MODEL_PARALLEL_RNG, get_rng_state_tracker
from paddle.nn import functional

from sameloss.common.spec.recipe import Model
from sameloss.paddle_cases.backend import device
from sameloss.suite.backend.context import RankContext


def is_used(context: RankContext, model: Model) -> bool:
    return model.attention_dropout or context.layout.sp


def seed(context: RankContext, random_seed: int) -> None:
    tracker = get_rng_state_tracker()
    tracker.reset()
    tracker.add(MODEL_PARALLEL_RNG, random_seed + 1 + context.tp_rank)


def dropout(x: Tensor, rate: float, training: bool, is_split: bool) -> Tensor:
    if not (is_split and training and rate):
        return functional.dropout(x, rate, training=training)
    with get_rng_state_tracker().rng_state():
        return functional.dropout(x, rate)


def state(context: RankContext) -> Any:
    """The tracker's state for this rank's device. It has one for each visible device."""
    return get_rng_state_tracker().get_states_tracker()[MODEL_PARALLEL_RNG][context.device.index]


def set_state(context: RankContext, saved: Any) -> None:
    tracker = get_rng_state_tracker()
    states = tracker.get_states_tracker()
    states[MODEL_PARALLEL_RNG][context.device.index] = saved
    tracker.set_states_tracker(states)


def random_state(context: RankContext) -> bytes:
    """Read the state where dropout draws from it, and not as the checkpoint does."""
    with get_rng_state_tracker().rng_state():
        return device.random_state(context)
