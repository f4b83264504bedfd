"""A mixture of experts, as in ERNIE 4.5: Qwen2's block, whose MLP becomes the shared expert.

A softmax router sends each token to two experts, and weighs them by their share of the two scores.
Two things even out the load, as in DeepSeek-V3. A balancing bias takes part in the choice alone,
and moves after each step. An auxiliary loss is taken for each sequence, so that it does not depend
on how a batch is split. It adds to the gradient, and is not part of the loss that is reported.
"""

from collections.abc import Iterator
from typing import Any

import numpy

from sameloss.common.arrays import Array
from sameloss.common.errors import require
from sameloss.common.models.decoder import Arithmetic
from sameloss.common.models.qwen2 import Qwen2, gated
from sameloss.common.models.routing import TOP, as_mask
from sameloss.common.models.table import Parameter, Sizes

AUXILIARY_WEIGHT = 0.01
ROUTERS = ("random", "idle", "tied")


def balance_of(block: str) -> str:
    return f"{block}.moe.balance"


def balance_step(sizes: Sizes, load: Array) -> Array:
    """What is added to the balancing bias, given each expert's tokens in the whole batch.

    The rates are powers of two, so every precision takes the same step.
    """
    rate = 2.0**-2 if sizes.router == "idle" else 2.0**-6
    return numpy.asarray(rate * numpy.sign(load.sum() - load * len(load)), numpy.float32)


class Moe(Qwen2):
    def __init__(self, sizes: Sizes) -> None:
        require(sizes.experts > TOP, f"a router needs more than {TOP} experts to choose from")
        super().__init__(sizes)

    def expert_parameters(self, block: str) -> Iterator[Parameter]:
        """The experts are stacked, as [expert, outputs, inputs], in both frameworks."""
        experts, hidden = self.sizes.experts, self.sizes.hidden
        yield Parameter(f"{block}.moe.router", (experts, hidden))
        yield Parameter(balance_of(block), (experts,), decays=False, is_buffer=True, trains=False)
        narrow = hidden // 2
        shapes = {"gate": (narrow, hidden), "up": (narrow, hidden), "down": (hidden, narrow)}
        for name, shape in shapes.items():
            yield Parameter(f"{block}.moe.experts.{name}", (experts, *shape), is_expert=True)

    def initial_values(self, parameter: Parameter, random: numpy.random.RandomState) -> Array:
        values = super().initial_values(parameter, random)
        if parameter.is_buffer:
            values *= 0.2
        if self.sizes.router == "idle" and parameter.is_buffer:
            # Scores are below 1, and two steps close the gap by at most 1.
            values[-1] = values.min() - 1.5
        if self.sizes.router == "tied" and parameter.is_buffer:
            values[1] = values[0]
        if self.sizes.router == "tied" and parameter.name.endswith(".router"):
            values[1] = values[0] * (1 + 2.0**-23)
        return values

    def mlp(self, ops: Arithmetic, block: str, x: Any) -> Any:
        np, experts = ops.np, self.sizes.experts
        logits = ops.store(ops.project(x, ops.weights[f"{block}.moe.router"]))
        odds = np.exp(logits - ops.detach(logits).max(-1, keepdims=True))
        scores = odds / np.sum(odds, -1, keepdims=True)
        balance = ops.detach(ops.weights[balance_of(block)])
        routes = ops.routing.choose(block, ops.detach(scores) + balance)
        chosen = ops.constant(as_mask(routes, experts))

        by_sequence = np.sum(chosen.mean(1) * np.sum(scores, 1), -1) * experts / x.shape[1]
        ops.routing.auxiliary_loss += AUXILIARY_WEIGHT * np.sum(by_sequence) / x.shape[0]

        # Every expert takes every token here, and those that were not chosen get a weight of 0.
        shares = ops.store(scores * chosen / np.sum(scores * chosen, -1, keepdims=True))
        gate, up, down = (
            np.swapaxes(ops.weights[f"{block}.moe.experts.{name}"], 1, 2)
            for name in ("gate", "up", "down")
        )
        tokens = np.reshape(x, (1, -1, x.shape[-1]))
        outputs = ops.store(gated(ops, ops.store(tokens @ up), ops.store(tokens @ gate)) @ down)
        mixed = np.sum(ops.store(outputs * np.reshape(shares, (-1, experts)).T[..., None]), 0)
        return ops.store(super().mlp(ops, block, x) + ops.store(np.reshape(mixed, x.shape)))
