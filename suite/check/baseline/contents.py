"""What a baseline holds. These classes are format 1, so a change to them needs a new format."""

from typing import Annotated

from msgspec import Meta, Struct

from sameloss.common.errors import require
from sameloss.common.state.dtypes import EPSILONS

SUMS = 32  # of each tensor, in float32
SUMS_BYTES = 4 * SUMS
MOST_ELEMENTS = 1 << 40

Count = Annotated[int, Meta(ge=0, le=1 << 20)]
Length = Annotated[int, Meta(ge=0, le=MOST_ELEMENTS)]
Shape = Annotated[list[Length], Meta(max_length=16)]
Size = Annotated[float, Meta(ge=0)]
Sums = Annotated[bytes, Meta(min_length=SUMS_BYTES, max_length=SUMS_BYTES)]
Settings = dict[str, float | bool | str | list[int] | None]


class Step(Struct, forbid_unknown_fields=True):
    number: Annotated[int, Meta(ge=-(1 << 40), le=1 << 40)]
    loss: float
    bound: Size | None  # None once rounding alone may change the whole loss
    rates: list[float] | None  # None once they follow the loss, or if no optimizer was seen
    batch: list[str]  # a hash of the samples of each input that changes from step to step
    start: str  # a hash of the weights, the buffers and the optimizers' tensors, if they were read


class Summary(Struct, array_like=True):
    """One whole tensor at one moment."""

    sums: Sums | None
    bound: Size | None  # None if it could not be measured
    replicas: list[tuple[list[Count], Sums]]  # each with its ranks, if they differ


class Activation(Struct, array_like=True):
    """One input or output of a module, by its largest, smallest and mean value of each feature."""

    shape: Shape  # in the first micro-batch of one rank
    is_float: bool
    sums: Sums
    bound: Size | None


class Event(Struct, array_like=True):
    layer: str
    leaves: bool
    draws: Count
    values: list[Activation]


class Rank(Struct, array_like=True):
    stage: Count
    losses: list[float]
    labels: list[Length]
    norm: float


class Traced(Struct, array_like=True):
    """One of the first steps. Its fields are those of a `Trace`."""

    events: list[Event]
    gradients: dict[str, Summary]  # with no sums for a parameter that gets none
    clipped: dict[str, Summary]  # with no sums where no clip was seen
    after: dict[str, Summary]  # a parameter has the bound of its update
    rules: dict[str, Settings]
    ranks: Annotated[list[Rank], Meta(min_length=1)]
    passes: Count
    norm: float
    is_stepped: bool
    is_complete: bool
    draws: Count
    generators: str  # a hash of their states as the step starts, if it draws from them


class Layer(Struct, array_like=True):
    kind: str
    site: str
    code: str
    settings: Settings


class Tensor(Struct, array_like=True):
    shape: Shape
    dtype: str
    layer: str
    name: str
    first_name: str
    is_buffer: bool
    is_trained: bool
    is_idle: bool


class Model(Struct, array_like=True):
    framework: str
    unwatched: str
    layers: dict[str, Layer]
    tensors: dict[str, Tensor]
    start: dict[str, Summary]
    steps: Annotated[list[Traced], Meta(min_length=1)]


class Baseline(Struct, forbid_unknown_fields=True):
    environment: dict[str, str]  # the versions and settings
    dtype: str  # whose rounding the bounds allow for
    is_repeatable: bool  # whether two runs had the same bits
    steps: Annotated[list[Step], Meta(min_length=2)]
    end: str  # a hash of the same as a step's `start`, after the last one
    model: Model


def require_consistent(baseline: Baseline) -> None:
    """Raise UsageError if one part names what another lacks."""
    model, numbers = baseline.model, [step.number for step in baseline.steps]
    require(baseline.dtype in EPSILONS, "its precision is unknown")
    require(numbers == sorted(set(numbers)), "its steps are out of order")
    require(len(model.steps) <= len(numbers), "it has the layers of steps that it lacks")
    layers = {each.layer for each in model.tensors.values()}
    layers |= {event.layer for step in model.steps for event in step.events}
    require(layers <= model.layers.keys(), "it names a layer that it lacks")
    tensors = {each.first_name for each in model.tensors.values()}
    for step in model.steps:
        tensors |= {*step.gradients, *step.after}
        seen = {name for name, each in step.gradients.items() if each.sums}
        clipped = {name for name, each in step.clipped.items() if each.sums}
        require(clipped <= seen, "it clips a gradient that it lacks")
    require(tensors | model.start.keys() <= model.tensors.keys(), "it names a tensor that it lacks")
    factors = [rule.get("beta2", 0) for step in model.steps for rule in step.rules.values()]
    require(all(isinstance(each, int | float) for each in factors), "a beta is no number")
    weights = (model.start, *(step.after for step in model.steps))
    require(all(each.sums for own in weights for each in own.values()), "a weight has no sums")
