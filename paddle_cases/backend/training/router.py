"""The router of a mixture of experts, with its auxiliary loss and its balancing bias.

Paddle's own `MoELayer` needs kernels that a CPU lacks, and has no balancing bias.
"""

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.autograd import PyLayer
from paddle.nn import functional

from sameloss.common.arrays import Array
from sameloss.common.models.moe import AUXILIARY_WEIGHT, balance_step
from sameloss.common.models.routing import TOP
from sameloss.common.spec.recipe import Model
from sameloss.paddle_cases.backend.training.experts import Experts, take
from sameloss.paddle_cases.backend.training.sequence import Split


class Mixture(nn.Layer):
    """Sends each token to two experts, and mixes their outputs."""

    def __init__(self, model: Model, split: Split) -> None:
        super().__init__()
        self.model, self.split = model, split
        self.router = self.create_parameter([model.experts, model.hidden])
        self.register_buffer("balance", paddle.zeros([model.experts], "float32"))
        self.experts = Experts(model, split.layout)
        self.loss_scale = 1.0  # what the loss of a micro-batch is multiplied by
        self.routes: Array = np.empty(0)  # of the last forward pass

    def forward(self, x: Tensor) -> Tensor:
        x = self.split.swapped(x)
        logits = paddle.matmul(x, self.router, transpose_y=True)
        with paddle.amp.auto_cast(enable=False):
            scores = functional.softmax(logits.astype("float32"))
            self.routes = paddle.topk(scores.detach() + self.balance, TOP)[1].numpy()
            picks = np.eye(self.model.experts, dtype=np.float32)[self.routes]
            if self.training:
                auxiliary = self._auxiliary_loss(scores, picks)
                scores = AddLoss.apply(scores, auxiliary, self.loss_scale)
            picked = (scores.unsqueeze(2) * paddle.to_tensor(picks)).sum(-1)
            shares = picked / picked.sum(-1, keepdim=True)
        rows = take(x.flatten(0, 1), np.arange(self.routes.size) // TOP)
        outputs = self.experts(rows, self.routes.ravel()).reshape([*self.routes.shape, -1])
        mixed = (outputs * shares.astype(outputs.dtype).unsqueeze(-1)).sum(2)
        return self.split.swapped(mixed.astype(outputs.dtype))

    def _auxiliary_loss(self, scores: Tensor, picks: Array) -> Tensor:
        """This rank's term of it. Where a sequence is split, the ranks' terms add up."""
        load = paddle.to_tensor(picks.sum((1, 2)))
        self.split.sum_over_parts(load)
        weight = AUXILIARY_WEIGHT * self.model.experts / self.model.length**2 / len(picks)
        return (load * scores.sum(1)).sum() * (weight * self.split.cp * self.split.loss_weight)


class AddLoss(PyLayer):
    """Passes `x` on, and adds a loss to the backward pass. That works on any pipeline stage."""

    @staticmethod
    def forward(context: Any, x: Tensor, _loss: Tensor, scale: float) -> Tensor:
        context.scale = scale
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, paddle.full([], context.scale, "float32")


class Routers:
    """Follows a rank's mixtures through the micro-batches of one batch."""

    def __init__(self, layers: nn.Layer, model: Model, split: Split) -> None:
        self.model, self.split = model, split
        blocks = [layer for layer in layers.sublayers() if hasattr(layer, "moe")]
        self._mixtures: dict[int, Mixture] = {block.number: block.moe for block in blocks}
        self._taken: dict[int, list[Array]] = {}
        for block in blocks:
            block.moe.balance = block.moe.balance.astype("float32")  # `amp.decorate` casts buffers
            # On the block, since recomputation runs only what is inside it again.
            block.register_forward_post_hook(self._note)

    def _note(self, block: nn.Layer, *_: object) -> None:
        self._taken.setdefault(block.number, []).append(block.moe.routes)

    def start_batch(self, loss_scale: float = 1.0) -> None:
        self._taken = {}
        for mixture in self._mixtures.values():
            mixture.loss_scale = loss_scale

    def routes(self) -> dict[str, Array]:
        found = {}
        for number, parts in self._taken.items():
            own = np.concatenate(parts)
            found[f"blocks.{number}"] = np.full((len(own), self.model.length, TOP), -1)
            found[f"blocks.{number}"][:, self.split.held] = own
        return found

    def move_biases(self) -> None:
        """Move the balancing biases. TP peers multiply all loads alike, which changes no step."""
        if not self._mixtures:
            return
        counts = np.zeros((self.model.layers, self.model.experts), np.int64)
        for number, parts in self._taken.items():
            counts[number] = np.bincount(np.ravel(parts), minlength=self.model.experts)
        loads = paddle.to_tensor(counts)
        if self.split.layout.world > 1:
            dist.all_reduce(loads)
        for number, mixture in self._mixtures.items():
            step = balance_step(self.model, loads.numpy()[number])
            mixture.balance.add_(paddle.to_tensor(step))
