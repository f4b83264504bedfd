"""The referee: true values from float64, and bounds from the size of rounding.

The recipe runs twice, in float64 and in its working precision. The gap between the two is what
rounding alone does to each value, and the bound is `MULTIPLE` times that gap.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sameloss.common.arrays import Array, Tensors, largest
from sameloss.common.data import Batch, Sampler
from sameloss.common.errors import require
from sameloss.common.generation import continuations, greedy
from sameloss.common.models import initial_weights
from sameloss.common.models.routing import Routing
from sameloss.common.recording import state
from sameloss.common.referee.network import Network, NetworkTraining, cross_entropy
from sameloss.common.referee.routes import Routes, misrouted, near_ties
from sameloss.common.referee.training import Progress, Training
from sameloss.common.spec import quantization
from sameloss.common.spec.recipe import AVERAGE, Recipe
from sameloss.common.state import dtypes
from sameloss.common.state.distances import MULTIPLE

EPSILONS = {name: dtypes.EPSILONS[dtype] for name, dtype in dtypes.PRECISIONS.items()}
OWN_ROUTES = Routes({})


class Bounded(NamedTuple):
    """A true value, and how far each element may be from it."""

    value: Array
    bound: Array | float


@dataclass(frozen=True)
class Truth:
    """The correct results of one step and the state after it, with their bounds."""

    loss: Bounded
    rate: float
    samples: tuple[int, ...]
    gradients: dict[str, Bounded]
    gradient_norm: Bounded
    state: dict[str, Bounded]
    misrouted: str | None = None  # describes a route that no rounding explains
    near_ties: int = 0  # the routes that rounding explains


class Referee:
    """Computes the results that a recipe without dropout must give. Steps count from 1.

    A library's model brings its own `trainings`: the exact one, and the one that rounds.
    """

    def __init__(
        self,
        recipe: Recipe,
        routes: Routes = OWN_ROUTES,
        trainings: tuple[Training, Training] | None = None,
    ) -> None:
        _require_no_dropout(recipe)
        require(trainings or not recipe.model.config, "only a scenario can referee a Model.config")
        quantization.require_none(recipe)
        self.recipe, self._routes = recipe, routes
        self._recipes = [(0, recipe)]  # each with the number of steps that came before it
        self._exact, self._working = trainings or (
            NetworkTraining(recipe, "fp64"),
            NetworkTraining(recipe, recipe.precision),
        )
        self._epsilon = EPSILONS[recipe.precision]
        self._loss_rounding = 0.0
        self._magnified: Tensors = {}
        self._inherited: dict[str, float] = {}
        self._start = self._bounded_state()
        self._truths: list[Truth] = []

    def changed(self, step: int, recipe: Recipe) -> Referee:
        """The referee of a run that resumes this one under `recipe`, once `step` steps are done."""
        _require_no_dropout(recipe)
        shapes = (state.tensor_shapes(replace(r, trained=("*",))) for r in (recipe, self.recipe))
        require(
            next(shapes) == next(shapes),
            "the referee cannot follow a resume into an optimizer that keeps other state",
        )
        (_, first), *changes = (each for each in self._recipes if each[0] <= step)
        later = Referee(first, self._routes)
        for done, each in (*changes, (step, recipe)):
            later.state(done)
            later._change(each)
        return later

    def _change(self, recipe: Recipe) -> None:
        self._recipes.append((self._exact.done, recipe))
        self.recipe, self._epsilon = recipe, max(self._epsilon, EPSILONS[recipe.precision])
        for training in (self._exact, self._working):
            training.change(recipe)

    def initial_weights(self) -> Tensors:
        return initial_weights(self.recipe.model, self.recipe.seed)

    def batch(self, step: int) -> Batch:
        sampler = Sampler(self.recipe)
        sampler.seek((step - 1) * self.recipe.data.batch)
        return sampler.next_batch()

    def losses(self, steps: int) -> list[float]:
        return [float(self.truth(step).loss.value) for step in range(1, steps + 1)]

    def loss_bounds(self, steps: int) -> list[float]:
        return [float(self.truth(step).loss.bound) for step in range(1, steps + 1)]

    def truth(self, step: int) -> Truth:
        while len(self._truths) < step:
            self._truths.append(self._advance())
        return self._truths[step - 1]

    def state(self, step: int) -> dict[str, Bounded]:
        return self.truth(step).state if step else self._start

    def held_out_logits(self, step: int) -> Bounded:
        batch = Sampler(self.recipe).held_out
        exact_routing = Routing(self._routes.of(step, held_out=True))
        exact = self._network(step, "fp64", exact_routing).logits(batch)
        # Weights that are off by their own rounding move the logits too.
        routing = Routing(exact_routing.routes)
        perturbed = self._network(step, self.recipe.precision, routing, True).logits(batch)
        bounded = self._bounded(exact, perturbed, self._epsilon)
        if misrouted(exact_routing, routing, MULTIPLE, EPSILONS["fp32"]):
            return bounded._replace(value=self._network(step, "fp64").logits(batch))
        return bounded

    def continuations(self, step: int, prompt: int) -> list[list[int]]:
        network = self._network(step, "fp64")

        def next_logits(tokens: list[int]) -> Array:
            row = np.array([tokens])
            return np.asarray(network.logits(Batch(row[:, 0], row, row))[0, -1])

        def generate(tokens: list[int], end: int | None) -> list[int]:
            return greedy(next_logits, tokens, self.recipe.model.length, end)

        return continuations(generate, self.recipe, prompt)

    def _network(
        self, step: int, precision: str, routing: Routing | None = None, perturbed: bool = False
    ) -> Network:
        weights, random = {}, np.random.RandomState(step)
        for name in self._exact.weights:
            value, bound = self.state(step)[state.parameter_key(name)]
            noise = random.uniform(-1, 1, value.shape) * bound / MULTIPLE
            weights[name] = value + noise if perturbed else value
        return Network(self.recipe.model, weights, precision, routing)

    def _advance(self) -> Truth:
        exact = self._exact.step(self._routes.of(self._exact.done + 1))
        # By the same routes, or else a near tie would count as rounding and widen every bound.
        working = self._working.step(exact.routing.routes)
        require(
            np.isfinite(working.loss) and exact.gradients.keys() == working.gradients.keys(),
            f"this recipe overflows {self.recipe.precision} at step {self._exact.done}, so "
            "no bound can be derived",
        )
        # Per-token errors can cancel by luck, so the loss's rounding is at least their standard
        # error, and at least the worst so far. The loss itself is always computed in fp32.
        by_token = exact.token_losses - working.token_losses
        standard_error = float(np.linalg.norm(by_token)) / by_token.size
        gap = max(abs(exact.loss - working.loss), EPSILONS["fp32"] * abs(exact.loss))
        self._loss_rounding = max(self._loss_rounding, gap, standard_error)
        gradients = self._bounded_gradients(exact.gradients, working.gradients)
        self._follow_rounding(exact, working)
        norm = np.sqrt(sum(np.sum(value**2) for value, _ in gradients.values()))
        # No norm can move by more than the norm of the change.
        gaps = (np.sum((g - working.gradients[name]) ** 2) for name, g in exact.gradients.items())
        return Truth(
            Bounded(np.array(exact.loss), MULTIPLE * self._loss_rounding),
            exact.rate,
            exact.samples,
            gradients,
            Bounded(np.array(norm), MULTIPLE * float(np.sqrt(sum(gaps)))),
            self._bounded_state(),
            misrouted(exact.routing, working.routing, MULTIPLE, EPSILONS["fp32"]),
            near_ties(exact.routing),
        )

    def _bounded_gradients(self, exact: Tensors, working: Tensors) -> dict[str, Bounded]:
        """Bound each gradient.

        A small tensor can round well by luck, so no relative error counts as less than the median.
        """
        relative = {
            name: largest(grad - working[name]) / (largest(grad) or 1.0)
            for name, grad in exact.items()
        }
        floor = max(self._epsilon, float(np.median([*relative.values()] or [0])))
        for name, own in relative.items():
            # A moment inherits the rounding of its gradients, and a square doubles it.
            for slot in self._exact.slots[name]:
                key = state.optimizer_key(name, slot)
                power = 2 if slot in self.recipe.optimizer.rule.squared_slots else 1
                self._inherited[key] = max(self._inherited.get(key, 0), power * max(own, floor))
        return {
            state.gradient_key(name): self._bounded(grad, working[name], floor)
            for name, grad in exact.items()
        }

    def _follow_rounding(self, exact: Progress, working: Progress) -> None:
        """Add up, element by element, how far the gradient's rounding can move a weight.

        Adam divides by the gradient's size. Where the true gradient is about zero, as for the key
        bias, that turns rounding into whole steps. Only those elements get the wider bound.
        """
        for name, grad in exact.gradients.items():
            denominator = self.recipe.optimizer.rule.denominator(self._exact.slots[name])
            if denominator is None:
                continue
            noise = np.sqrt(np.mean((grad - working.gradients[name]) ** 2)) * exact.clip_factor
            moved = exact.rate * np.minimum(1, noise / denominator)
            key = state.parameter_key(name)
            self._magnified[key] = self._magnified.get(key, 0) + moved
        for name in self.recipe.averages:  # an average takes on its share of that
            key, own = state.parameter_key(name), state.parameter_key(name.removeprefix(AVERAGE))
            if own in self._magnified:
                before, share = self._magnified.get(key, 0), 1 - (self.recipe.average or 0)
                self._magnified[key] = before + share * (self._magnified[own] - before)

    def _bounded_state(self) -> dict[str, Bounded]:
        working, bounded = self._working.state(), {}
        for key, value in self._exact.state().items():
            if value.ndim == 0:  # counts and the loss scale have no rounding
                bounded[key] = Bounded(value, 0.0)
            else:
                epsilon = self._inherited.get(key, EPSILONS["fp32"])
                bounded[key] = self._bounded(value, working[key], epsilon, self._magnified.get(key))
            if key.rpartition("/")[2] in self.recipe.optimizer.rule.squared_slots:
                # Where the true gradient is zero, this is the square of its rounding alone.
                squared = (MULTIPLE * largest(np.sqrt(value) - np.sqrt(working[key]))) ** 2
                bounded[key] = Bounded(value, max(float(bounded[key].bound), squared))
        return bounded

    @staticmethod
    def _bounded(
        exact: Array, working: Array, epsilon: float, magnified: Array | None = None
    ) -> Bounded:
        gap, floor = np.abs(exact - working), epsilon * largest(exact)
        if magnified is None:
            return Bounded(exact, MULTIPLE * max(largest(gap), floor))
        unexplained = largest(np.maximum(gap - magnified, 0))
        return Bounded(exact, MULTIPLE * (max(unexplained, floor) + magnified))


def _require_no_dropout(recipe: Recipe) -> None:
    require(not recipe.model.dropout, "the referee needs recipe.without_dropout()")


def held_out_loss(recipe: Recipe, logits: Array) -> float:
    return float(cross_entropy(logits.astype(np.float64), Sampler(recipe).held_out.labels))


def referee_for(
    recipe: Recipe, changes: Sequence[tuple[int, Recipe]] = (), routes: Routes = OWN_ROUTES
) -> Referee:
    """A referee shared by all recipes that differ only in how the work is split.

    Each of the `changes` is a step, and the recipe with which training resumes after that step.
    """
    referee = _shared(_arithmetic(recipe), routes)
    for step, later in changes:
        if _arithmetic(later) != referee.recipe:
            referee = referee.changed(step, _arithmetic(later))
    return referee


def _arithmetic(recipe: Recipe) -> Recipe:
    """Reset the settings that change only how the work is split, so that referees are shared."""
    data = replace(recipe.data, micro_batch=1, workers=0)
    optimizer = replace(recipe.optimizer, implementation="default")
    plain = replace(recipe, recompute=False, loss_parallel=False, compile=False)
    return replace(plain, data=data, optimizer=optimizer).with_model(attention_dropout=False)


_shared = functools.lru_cache(maxsize=32)(Referee)
