"""What one rank holds of a user's model and optimizer, under the whole model's names."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sameloss.common.errors import UsageError
from sameloss.common.state.dtypes import dtype_of
from sameloss.common.state.keys import Role
from sameloss.common.state.regions import Region
from sameloss.common.state.wrappers import plain_name
from sameloss.suite.backend import FRAMEWORKS, backend_for
from sameloss.suite.live.handover import OptimizerAccess
from sameloss.suite.live.holdings import Holdings
from sameloss.suite.live.protocol import ModelTensor, Part
from sameloss.suite.live.reader import Reader
from sameloss.suite.portable.outline import Report, WholeTensor
from sameloss.suite.portable.ranks import Ranks

EXTRA_STATE = "_extra_state"  # as in Torch's `state_dict`
Use = tuple[str, str]  # the path of a layer that has a tensor, and that layer's name for it


class Stepped(NamedTuple):
    """The shard of a parameter that this rank's optimizer updates, and has the state of."""

    optimizer: OptimizerAccess
    parameter: Any
    region: Region


@dataclass(frozen=True)
class LocalTensor:
    names: list[WholeTensor]  # several if it is tied
    part: Part  # in the framework's own orientation
    stepped: Stepped | None


class Given:
    """The arguments as lists, and the ranks that must take part. It calls no collective."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        models, self.optimizers = _listed(model), [] if optimizer is None else _listed(optimizer)
        is_list = isinstance(model, list | tuple)
        self.reader = reader = _reader_of(models, is_list)
        self.problem = _problem(reader, models)  # it is raised once the ranks have met
        self.chunks = [chunk for each in models for chunk in reader.handover.chunks(each)]
        place = reader.process.rank_and_world()
        # All the ranks of the job, although one of them may save a whole model by itself.
        self.job = (
            Ranks(reader.exchange(self.chunks), *place) if place and place[1] > 1 else Ranks()
        )
        is_split = is_list or reader.handover.is_split(model, self.optimizers)
        self.ranks = self.job if is_split else Ranks()


class LocalModel:
    def __init__(self, given: Given) -> None:
        if given.problem:
            raise UsageError(given.problem)
        reader = self.reader = replace(given.reader, adapters=given.reader.handover.ADAPTERS)
        self.problems: list[str] = []
        self.optimizers = [reader.handover.access(each) for each in given.optimizers]
        models = [("", reader.models.layers(chunk) or {}) for chunk in given.chunks]
        self.layers = [layer for _, layers in models for layer in layers.values()]
        wrappers = reader.handover.prepare(self.layers, given.optimizers)
        inner = [each.optimizer for each in self.optimizers]
        self._holdings = Holdings(reader, models, inner, wrappers)
        self._own_names = {
            (id(tensor), plain_name(path, name))
            for _, layers in models
            for path, layer in layers.items()
            for name, _, tensor in reader.models.own_tensors(layer)
        }
        self._uses: dict[int, dict[Use, ModelTensor]] = {}  # a tie may reach across the chunks
        owners = [self._add_uses(chunk) for chunk in given.chunks]
        self._stepped = self._find_stepped(set(self._uses))
        self._is_stage = any(map(reader.models.is_stage, self.layers))
        placed = {owner: list(self._placed(uses)) for owner, uses in self._uses.items()}
        chunks = [[each for owner in own for each in placed[owner]] for own in owners]
        self.tensors = list({id(each.part.owner): each for own in chunks for each in own}.values())
        self.report = Report(
            [
                [*(each.names for each in own), *self._extra_states(chunk)]
                for chunk, own in zip(given.chunks, chunks, strict=True)
            ],
            {each.kind for each in self.optimizers},
        )

    def _add_uses(self, chunk: Any) -> list[int]:
        """Return the ids of the chunk's tensors."""
        found = []
        for path, layer in self.reader.neutral_layers(chunk):
            for name, role, tensor in self.reader.models.own_tensors(layer):
                if role is not Role.UNSAVED_BUFFER:
                    neutral = self.reader.models.neutral(layer, name, tensor)
                    self._uses.setdefault(id(tensor), {})[path, name] = neutral
                    found.append(id(tensor))
        return list(dict.fromkeys(found))

    def _find_stepped(self, owners: set[int]) -> dict[int, Stepped]:
        found: dict[int, Stepped] = {}
        for optimizer, state in zip(self.optimizers, self._holdings.placed_states(), strict=True):
            strangers = 0
            for parameter in state.parameters:
                for part in self._holdings.parts(parameter):
                    if id(part.owner) not in owners or part.key.slot:
                        strangers += 1
                        break
                    if id(part.owner) in found and found[id(part.owner)].optimizer is not optimizer:
                        self.problems.append(f"two optimizers update {part.key.name}")
                    if part.region:
                        found[id(part.owner)] = Stepped(optimizer, parameter, part.region)
            if strangers:
                self.problems.append(
                    f"the model lacks {strangers} of the optimizer's {len(state.parameters)} "
                    "parameters"
                )
        return found

    def _placed(self, uses: Mapping[Use, ModelTensor]) -> Iterator[LocalTensor]:
        """Yield nothing for a slice that is all padding."""
        (_, own), first = next(iter(uses.items()))
        stepped = None if first.is_buffer else self._stepped.get(id(first.tensor))
        for part in self._holdings.parts(first.tensor):
            named = [(f"{path}.{each.name}".lstrip("."), each) for (path, _), each in uses.items()]
            # Only an adapter knows what a stage's tensor is called in the whole model.
            if self._is_stage or (id(first.tensor), part.key.name) not in self._own_names:
                path, dot, last = part.key.name.rpartition(".")
                named = [(path + dot + (first.name if last == own else last), first)]
            names = [self._whole(name, each, part, stepped) for name, each in named]
            yield LocalTensor(names, part, stepped)

    def _whole(self, name: str, own: ModelTensor, part: Part, at: Stepped | None) -> WholeTensor:
        shape = own.shape
        if self.reader.tensors.shape(own.tensor) != part.shape:  # it has its shard's shape
            shape = part.shape[::-1] if own.transposed else part.shape
        obstacle = self.reader.handover.obstacle(part)
        whole = WholeTensor(
            name,
            shape,
            dtype_of(own.tensor),
            own.transposed,
            own.is_buffer,
            obstacle,
            self.reader.models.kind_of(own),
        )
        if not at:
            return whole
        return replace(
            whole,
            is_held=True,
            is_trained=self.reader.tensors.needs_gradient(own.tensor),
            wants_master=at.optimizer.wants_master(at.parameter),
            has_master=at.optimizer.master(at.parameter) is not None,
            slot_types=at.optimizer.slot_types(at.parameter),
            place=at.optimizer.place(own.tensor),
            betas=at.optimizer.betas(at.parameter),
        )

    def _extra_states(self, chunk: Any) -> Iterator[list[WholeTensor]]:
        """Each is listed like a tensor, so that a mapping can leave it out."""
        for path, layer in self.reader.neutral_layers(chunk):
            if self.reader.handover.has_extra_state(layer):
                name = f"{path}.{EXTRA_STATE}".lstrip(".")
                obstacle = (
                    "comes from get_extra_state, which a portable model does not hold: "
                    f'carry it yourself, and leave it out with mapping={{"{name}": None}}'
                )
                yield [WholeTensor(name, (), "", obstacle=obstacle)]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _reader_of(models: Sequence[Any], is_list: bool) -> Reader:
    """A list with no model in it goes by the job's framework, so that all ranks hear of it."""
    of_jobs = []
    for name in filter(sys.modules.get, FRAMEWORKS):  # noqa: TID251 (never import a new one)
        reader = backend_for(name).reader()
        if any(map(reader.handover.chunks, models)):
            return reader
        if is_list and (place := reader.process.rank_and_world()) and place[1] > 1:
            of_jobs.append(reader)
    if not of_jobs:
        raise UsageError(_problem(None, models))
    return of_jobs[0]


def _problem(reader: Reader | None, models: Sequence[Any]) -> str | None:
    for each in models:
        if not (reader and reader.handover.chunks(each)):
            return f"the model must be a Torch module or a Paddle layer, not {type(each).__name__}"
    return None if models else "the list of the model's chunks is empty"
