"""Publishes a library's model, and computes the gradients from which its referee is built."""

import json
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch

from sameloss.common.arrays import Array, Tensors, largest
from sameloss.common.checkpoint import huggingface
from sameloss.common.data import Batch, Sampler
from sameloss.common.models.tiny_config import Config, differences
from sameloss.common.recording.journal import Journal
from sameloss.common.referee.library import LOSS, PRECISIONS, START, WITHOUT, LibraryTraining
from sameloss.common.spec.recipe import Recipe
from sameloss.common.state.distances import MULTIPLE
from sameloss.common.state.places import Places
from sameloss.common.state.regions import Shard
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.libraries import CHANGES
from sameloss.suite.backend.trainer import Unsupported
from sameloss.torch_cases.backend.library import publishing
from sameloss.torch_cases.backend.library.arithmetic import Float64, RoundedToFloat32

MAX_DRAWS = 20
# Without one of these, the model would have other shapes, or the same loss.
NO_SETTING = re.compile(r"model_type|(num|n|moe_num)_.*|.*_(size|dim|rank|token_id)|tie_.*")


class Network:
    """Transformers' model in one process, in float64. For "fp32", each result is then rounded."""

    def __init__(self, config: Config, places: Places, precision: str) -> None:
        self.places, self.wide, self.precision = places, Float64(), precision
        self.steps: list[Tensors] = []
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        with self.wide:
            self.model = publishing.from_config(config, dtype=torch.float64, **plain).train()

    def _rounding(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.precision == "fp64" else RoundedToFloat32()

    def forward(self, weights: Tensors, batch: Batch) -> Any:
        for name, tensor in self.model.state_dict().items():
            tensor.copy_(torch.from_numpy(self.places.filled(name, tensor.numpy(), weights)))
        tokens = torch.tensor(batch.tokens)
        with self.wide, self._rounding():
            return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss

    def backward(self, weights: Tensors, batch: Batch) -> Tensors:
        self.model.zero_grad()
        loss = self.forward(weights, batch)
        with self._rounding():
            loss.backward()
        found: Tensors = {LOSS: loss.numpy(force=True)}
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                for key, region, values in self.places.shards(name, parameter.grad.numpy(), str):
                    region.paste(found.setdefault(key, np.zeros(region.whole)), values)
        self.steps.append(found)
        return found


def publish(context: RankContext, recipe: Recipe, journal: Journal) -> None:
    """Write the tiny model beside the checkpoints, and record all that `judge.libraries` reads."""
    folder = context.folder / "checkpoints" / huggingface.PUBLISHED
    publishing.stay_offline()
    config = publishing.tiny_config(recipe.model)
    template = publishing.write_template(config, folder)
    for draw in range(MAX_DRAWS):
        start = publishing.write_weights(template, recipe.model.hidden, recipe.seed, draw, folder)
        loaded = publishing.from_pretrained(folder)
        places = Places(start, {name: each.numpy() for name, each in loaded.state_dict().items()})
        exact, working = (Network(config, places, precision) for precision in PRECISIONS)
        _require_repeatable(exact, recipe, start)
        for network in (exact, working):
            _train(network, recipe, start)
        # Two right runs may route a token differently at a near tie, so such weights are no use.
        if not any(map(_is_near_tie, exact.wide.choices, working.wide.choices)):
            break
    else:
        raise Unsupported("a router always meets a tie within rounding: choose fewer steps")

    def record(moment: str, tensors: Tensors, step: int = 0, tag: str = "") -> None:
        shards = [Shard.whole(*item) for item in tensors.items()]
        journal.record("snapshot", shards, moment=moment, step=step, tag=tag)

    record(START, start)
    for network in (exact, working):
        for step, found in enumerate(network.steps, 1):
            record(network.precision, found, step)
    for setting, loss in _losses_without(config, places, recipe, start):
        record(WITHOUT, {LOSS: loss}, 1, setting)
    changes = differences(json.loads(recipe.model.config or ""), config)
    journal.record("facts", facts={CHANGES: "\n".join(changes)})


def _require_repeatable(network: Network, recipe: Recipe, start: Tensors) -> None:
    """Refuse a model that is random in training: its noise would count as rounding."""
    batch, family = Sampler(recipe).next_batch(), recipe.model.family
    try:
        first, second = (network.forward(start, batch).item() for _ in range(2))
    except (RuntimeError, IndexError, ValueError) as error:
        raise Unsupported(f"sameloss does not know every size of {family}: {error}") from error
    if first != second:
        raise Unsupported(f"{family} draws random numbers in training, so no two runs can agree")
    network.wide.choices.clear()


def _train(network: Network, recipe: Recipe, start: Tensors) -> None:
    parameters = network.model.named_parameters()
    trained = {n for name, p in parameters if p.requires_grad for n in network.places.names(name)}
    training = LibraryTraining(recipe, network.precision, start, trained, network.backward)
    for _ in range(recipe.schedule.total):
        training.step()


def _is_near_tie(exact: tuple[Array, int], working: tuple[Array, int]) -> bool:
    """Whether rounding could swap the last score that `topk` takes with the next one."""
    (scores, taken), rounded = exact, working[0]
    with np.errstate(invalid="ignore"):  # scores that a router has masked are equal, or infinite
        margins = scores[..., taken - 1 : taken] - scores[..., taken : taken + 1]
        rounding = largest(np.nan_to_num(scores - rounded))
    return bool(((margins > 0) & (margins < MULTIPLE * rounding)).any())


def _losses_without(
    config: Config, places: Places, recipe: Recipe, start: Tensors
) -> Iterator[tuple[str, Array]]:
    """The first loss without each setting that leaves the shapes alone and is not a default."""
    batch, whole = Sampler(recipe).next_batch(), publishing.configured(config).to_dict()
    for setting in (key for key in config if not NO_SETTING.fullmatch(key)):
        fewer = {key: value for key, value in config.items() if key != setting}
        with suppress(Exception), torch.no_grad():  # the rest may make no sense without it
            if publishing.configured(fewer).to_dict() != whole:
                yield setting, Network(fewer, places, "fp64").forward(start, batch).numpy()
