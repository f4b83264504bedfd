"""Training in NumPy, one step at a time, in a chosen precision."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from sameloss.common.arrays import Array, Tensors, largest
from sameloss.common.data import Batch, Sampler
from sameloss.common.models.moe import balance_of, balance_step
from sameloss.common.models.routing import Routing, as_mask
from sameloss.common.models.table import Parameter
from sameloss.common.recording import state
from sameloss.common.spec.recipe import AVERAGE, LossScale, Recipe

CLIP_EPSILON = 1e-6


@dataclass(frozen=True)
class Progress:
    """The results of one step. The gradients are from before clipping; a skipped step has none."""

    token_losses: Array
    rate: float
    samples: tuple[int, ...]
    gradients: Tensors
    clip_factor: float
    routing: Routing

    @property
    def loss(self) -> float:
        return float(self.token_losses.mean())


def _first_scale(recipe: Recipe) -> float:
    return LossScale.INITIAL if recipe.precision == "fp16" else 1.0


class Training(ABC):
    """Does all of a step but the backward pass, which a subclass gives."""

    def __init__(self, recipe: Recipe, precision: str, start: Tensors) -> None:
        self.recipe, self.precision = recipe, precision
        # The type of the master weights and the moments.
        self.real: Any = np.float64 if precision == "fp64" else np.float32
        self.weights: Tensors = {name: values.astype(self.real) for name, values in start.items()}
        self.averages = {name: self.weights[name.removeprefix(AVERAGE)] for name in recipe.averages}
        self.slots: dict[str, Tensors] = {}
        self._fit_slots()
        self.sampler = Sampler(recipe)
        self.done = self.good_steps = 0
        self.scale = _first_scale(recipe)

    @property
    def table(self) -> dict[str, Parameter]:
        return self.recipe.parameters

    @abstractmethod
    def backward(self, batch: Batch, routing: Routing) -> tuple[Tensors, Array]:
        """Return the gradients of the scaled loss, and the losses of which that is the mean."""

    def change(self, recipe: Recipe) -> None:
        """Continue with another recipe, from the same weights, moments and data position."""
        sampler = Sampler(recipe)
        sampler.seek(self.sampler.consumed)
        if (recipe.precision == "fp16") != (self.recipe.precision == "fp16"):
            self.scale, self.good_steps = _first_scale(recipe), 0
        if self.precision != "fp64":
            self.precision = recipe.precision
        self.recipe, self.sampler = recipe, sampler
        self._fit_slots()

    def _fit_slots(self) -> None:
        """A parameter's state starts from zeros when it is thawed, and goes when it is frozen."""
        for name, parameter in self.table.items():
            held = self.slots.get(name, {})
            self.slots[name] = {
                slot: held.get(slot, np.zeros(shape, self.real if shape else np.int64))
                for slot, shape in self.recipe.optimizer.slots(parameter).items()
            }

    def step(self, routes: Tensors | None = None) -> Progress:
        """Train one step. Tokens take the given `routes`, in the blocks that have some."""
        batch, rate = self.sampler.next_batch(), self.recipe.schedule.at(self.done)
        self.done += 1
        scale, routing = self.scale, Routing(routes or {})
        gradients, losses = self.backward(batch, routing)
        table = self.table
        gradients = {name: grad for name, grad in gradients.items() if table[name].trains}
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
        optimizer = self.recipe.optimizer
        for name, grad in gradients.items():
            weight, decay = self.weights[name], optimizer.decay(table[name])
            direction = optimizer.rule.direction(weight, grad * factor, self.slots[name], decay)
            self.weights[name] = weight - rate * direction
        self._update_buffers(routing)
        return Progress(losses, rate, tuple(batch.ids.tolist()), gradients, factor, routing)

    def _update_buffers(self, routing: Routing) -> None:
        """The balancing biases and the averages move at every step, even one that is skipped."""
        model = self.recipe.model
        for block, routes in routing.routes.items():
            load, name = as_mask(routes, model.experts).sum((0, 1)), balance_of(block)
            self.weights[name] = self.weights[name] + balance_step(model, load)
        for name, average in self.averages.items():
            weight = self.weights[name.removeprefix(AVERAGE)]
            self.averages[name] = average + (1 - (self.recipe.average or 0)) * (weight - average)

    def state(self) -> Tensors:
        tensors = {state.parameter_key(name): values for name, values in self.averages.items()}
        for name, values in self.weights.items():
            tensors[state.parameter_key(name)] = values
            for slot, held in self.slots[name].items():
                tensors[state.optimizer_key(name, slot)] = held
        tensors[state.SCHEDULER_STEP] = np.array(self.done)
        tensors[state.CONSUMED] = np.array(self.sampler.consumed)
        if self.recipe.precision == "fp16":
            tensors[state.SCALE] = np.array(self.scale)
            tensors[state.GOOD_STEPS] = np.array(self.good_steps)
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
