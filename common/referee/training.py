"""Training in NumPy, one step at a time, in a chosen precision."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from autograd import grad_and_aux

from sameloss.common.arrays import Array, Tensors, largest
from sameloss.common.data import Sampler
from sameloss.common.recording import state
from sameloss.common.referee.model import Network, token_losses
from sameloss.common.spec.recipe import LossScale, Recipe
from sameloss.common.transformer import initial_weights

CLIP_EPSILON = 1e-6


@dataclass(frozen=True)
class Progress:
    """One step. The gradients are from before clipping; a skipped step has none."""

    token_losses: Array
    rate: float
    samples: tuple[int, ...]
    gradients: Tensors
    clip_factor: float

    @property
    def loss(self) -> float:
        return float(self.token_losses.mean())


def _first_scale(recipe: Recipe) -> float:
    return LossScale.INITIAL if recipe.precision == "fp16" else 1.0


class Training:
    def __init__(self, recipe: Recipe, precision: str) -> None:
        self.recipe, self.precision = recipe, precision
        # Master weights, moments and hyperparameters all have this type, as in Paddle's kernels.
        self.real: Any = np.float64 if precision == "fp64" else np.float32
        start = initial_weights(recipe.model, recipe.seed)
        self.weights: Tensors = {name: values.astype(self.real) for name, values in start.items()}
        self.moments: dict[str, Tensors] = {
            slot: {name: np.zeros_like(values) for name, values in self.weights.items()}
            for slot in recipe.optimizer.moments
        }
        self.sampler = Sampler(recipe)
        self.done = self.updates = self.good_steps = 0
        self.scale = _first_scale(recipe)

    def change(self, recipe: Recipe) -> None:
        """Go on under another recipe, from the same weights, moments and place in the data."""
        sampler = Sampler(recipe)
        sampler.seek(self.sampler.consumed)
        if (recipe.precision == "fp16") != (self.recipe.precision == "fp16"):
            self.scale, self.good_steps = _first_scale(recipe), 0
        if self.precision != "fp64":
            self.precision = recipe.precision
        self.recipe, self.sampler = recipe, sampler

    def step(self) -> Progress:
        batch, rate = self.sampler.next_batch(), self.recipe.schedule.at(self.done)
        self.done += 1
        scale = self.scale

        def scaled_loss(flat: Any) -> tuple[Any, Any]:
            logits = Network(self.recipe.model, self._split(flat), self.precision).logits(batch)
            losses = token_losses(logits, batch.labels)
            return losses.sum() / losses.size * scale, losses

        # One vector, because autograd goes through a whole dictionary for each key that is read.
        weights = np.concatenate([values.ravel() for values in self.weights.values()])
        with np.errstate(over="ignore", invalid="ignore"):
            gradient, losses = grad_and_aux(scaled_loss)(weights)
        gradients = self._split(gradient)
        if self.recipe.precision == "fp16" and self._overflows(gradients):
            gradients = {}
        gradients = {name: (grad / scale).astype(self.real) for name, grad in gradients.items()}
        factor = 1.0
        if self.recipe.clip and gradients:
            norm = np.sqrt(sum(np.sum(grad * grad) for grad in gradients.values()))
            # The frameworks guard this division in three different ways. The working run takes
            # the furthest from the truth, so that the bounds allow for all of them.
            guard = 0.0 if self.precision == "fp64" else CLIP_EPSILON
            factor = float(self.recipe.clip / (max(norm, self.recipe.clip) + guard))
        self.updates += bool(gradients)
        for name, grad in gradients.items():
            self.weights[name] = self._updated(name, grad * factor, rate)
        return Progress(losses, rate, tuple(batch.ids.tolist()), gradients, factor)

    def state(self) -> Tensors:
        tensors = {}
        for name, values in self.weights.items():
            tensors[state.parameter_key(name)] = values
            for slot, moments in self.moments.items():
                tensors[state.optimizer_key(name, slot)] = moments[name]
            if self.recipe.optimizer.counts_steps:
                tensors[state.optimizer_key(name, "step")] = np.array(self.updates)
        tensors[state.SCHEDULER_STEP] = np.array(self.done)
        tensors[state.CONSUMED] = np.array(self.sampler.consumed)
        if self.recipe.precision == "fp16":
            tensors[state.SCALE] = np.array(self.scale)
            tensors[state.GOOD_STEPS] = np.array(self.good_steps)
        return tensors

    def denominator(self, name: str) -> Array:
        """What Adam and LAMB divide the mean gradient by."""
        optimizer = self.recipe.optimizer
        correction = 1 - self.real(optimizer.betas[1]) ** self.updates
        mean_square = self.moments["exp_avg_sq"][name] / correction
        return np.asarray(np.sqrt(mean_square) + optimizer.epsilon)

    def _split(self, flat: Any) -> Tensors:
        tensors, start = {}, 0
        for name, values in self.weights.items():
            tensors[name] = flat[start : start + values.size].reshape(values.shape)
            start += values.size
        return tensors

    def _overflows(self, gradients: Tensors) -> bool:
        limit = float(np.finfo(np.float16).max)
        overflow = not all(largest(grad) <= limit for grad in gradients.values())
        self.good_steps = 0 if overflow else self.good_steps + 1
        if overflow:
            self.scale *= LossScale.BACKOFF
        elif self.good_steps == LossScale.INTERVAL:
            self.scale, self.good_steps = self.scale * LossScale.GROWTH, 0
        return overflow

    def _updated(self, name: str, grad: Array, rate: float) -> Array:
        optimizer, weight = self.recipe.optimizer, self.weights[name]
        decay = optimizer.decay(name) * weight
        if optimizer.kind in ("sgd", "adam"):
            grad = grad + decay
        if optimizer.kind == "sgd":
            change = grad
            if optimizer.momentum:
                velocity = self.moments["momentum"]
                change = velocity[name] = optimizer.momentum * velocity[name] + grad
            return np.asarray(weight - rate * change)

        beta1, beta2 = map(self.real, optimizer.betas)
        mean, square = self.moments["exp_avg"], self.moments["exp_avg_sq"]
        mean[name] = beta1 * mean[name] + (1 - beta1) * grad
        square[name] = beta2 * square[name] + (1 - beta2) * grad * grad
        change = mean[name] / (1 - beta1**self.updates) / self.denominator(name)
        if optimizer.kind != "adam":
            change = change + decay
        if optimizer.kind == "lamb" and optimizer.decay(name):
            change = change * (np.linalg.norm(weight) / np.linalg.norm(change))
        return np.asarray(weight - rate * change)
