"""The files in which each rank describes some steps layer by layer, and what they add up to.

They last for one check, so the probe's format number covers them.
"""

import base64
import json
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.blocks import Block
from sameloss.common.state.columns import Columns
from sameloss.suite.live.protocol import Settings

PLAN, RATES, EVALUATION = "plan.json", "rates", "evaluation"
# The fields of a trace that have a sketch of each tensor.
REACHED, BEFORE, GRADIENTS, CLIPPED, AFTER = MOMENTS = (
    "reached", "before", "gradients", "clipped", "after",
)  # fmt: skip


@dataclass
class Layer:
    kind: str  # its class
    site: str  # the file and line that built it
    code: str  # those of its `forward`
    settings: Settings
    ranks: list[int] = field(default_factory=list)


@dataclass
class Tensor:
    """A whole parameter or buffer, or a run of rows of a fused one."""

    shape: list[int]
    dtype: str
    layer: str
    first_name: str  # a tied tensor has several
    is_buffer: bool
    is_trained: bool
    # Ranks that split a tensor by hand hold several under one name. Each gets its rank added.
    name: str = ""  # without that
    ranks: list[int] = field(default_factory=list)
    is_idle: bool = False  # whether a pipeline's stage has built it, and does not use it
    # An outline says more of its starting values.
    is_constant: bool = False
    files: list[str] = field(default_factory=list)  # in the store
    equals: list[str] = field(default_factory=list)  # the original's tensors that have the same
    blocks: list[Block] = field(default_factory=list)  # or else where they lie in those


@dataclass
class Value:
    """One input or output of a call. If calls are pooled, it stands for those of all of them."""

    shape: list[int]
    is_float: bool
    sketch: Array  # of its elements, or else of its pooled columns
    swapped: Array | None = None  # with its first two axes swapped, as without `batch_first`
    columns: list[Columns] = field(default_factory=list)  # of each rank, if calls are pooled


@dataclass
class Event:
    """A layer is entered or left."""

    layer: str
    leaves: bool
    draws: int  # counts the events before which the framework drew random numbers
    values: list[Value]


@dataclass
class Replica:
    ranks: list[int]  # that hold it together
    sketch: Array


@dataclass
class Trace:
    """One step of the whole model. The sketches of tensors go by their first names."""

    framework: str = ""
    obstacle: str = ""  # why nothing could be traced
    unwatched: str = ""  # why calls are missing
    index: int = 0  # of the step, from 0. An evaluation has that of the step before it
    layers: dict[str, Layer] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    reached: dict[str, Array] = field(default_factory=dict)  # before a later step was set up
    before: dict[str, Array] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)  # of the first forward pass, or pooled
    draws: int = 0  # by the first backward pass
    types: list[str] = field(default_factory=list)  # of the calls' floats
    passes: int = 0
    # As a clip gets them, or else the optimizer. A sparse one is left out.
    gradients: dict[str, Array | None] = field(default_factory=dict)
    clipped: dict[str, Array] = field(default_factory=dict)  # if a clip was seen
    rules: dict[str, Settings] = field(default_factory=dict)
    after: dict[str, Array] = field(default_factory=dict)  # empty if ranks may not have them yet
    is_stepped: bool = False  # whether an optimizer was seen to get a gradient of the model
    is_complete: bool = False  # whether all optimizers have stepped, and hold only known tensors
    # All the replicas of each tensor whose replicas differ, by the moment. The first is above.
    replicas: dict[str, dict[str, list[Replica]]] = field(default_factory=dict)
    norm: float = 0.0  # of all the gradients that the optimizers get
    ranks: list["RankFacts"] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)  # what optimizers train besides those tensors

    @property
    def stages(self) -> int:
        return 1 + max((each.stage for each in self.ranks), default=0)


@dataclass
class Fit:
    """A rank's share of a gradient is `factor` times the original's, but for a rest."""

    factor: float
    rest: float  # its norm
    size: float  # the norm of the original's


@dataclass
class RankFacts:
    """What a step was like on one rank."""

    stage: int = 0  # of the pipeline
    prefix: str = ""  # of its names, if each stage has names of its own
    losses: list[float] = field(default_factory=list)  # of each backward pass that has one
    labels: list[int] = field(default_factory=list)  # the rows of the output that each one uses
    norm: float = 0.0  # of the gradients that its optimizers get
    fits: dict[str, Fit] = field(default_factory=dict)  # of each of those to the original's


@dataclass
class Link:
    """Says that a rank's tensor is one of the original's, or has some blocks of it."""

    name: str  # under which the trace lists it
    source: str  # the original's name, if it has one
    shape: list[int]  # of that
    blocks: list[Block] = field(default_factory=list)


@dataclass
class TracePlan:
    """What the tracer does in one run. By default it only records the first step."""

    steps: int = 1
    first: int = 0  # the index of the first. Later steps each start from the original's weights
    is_outline: bool = False  # whether it records only the starting weights and the order of calls
    pools: bool = False  # whether it pools the calls of all micro-batches and ranks
    evaluates: bool = False  # whether it also records the first evaluation
    passes: int = 0  # with no optimizer: the backward passes after which the gradients are whole
    store: str = ""  # the folder of the original's whole weights and gradients
    links: list[dict[str, list[Link]]] = field(default_factory=list)  # by rank and its own name
    prefixes: list[str] = field(default_factory=list)  # by rank, as in the outline
    fills_store: bool = False  # otherwise its updates take their gradients from the store
    same_start: bool = False  # whether the starting weights go through the store too
    perturbation: float = 0.0  # moves each starting weight by this share, rounded up to whole ulps
    seed: int = 0  # of the directions in which they move
    is_mirrored: bool = False  # whether each moves in the other direction
    swaps_axes: bool = False
    original: Trace | None = None  # the outline in which to look for the starting values


@dataclass
class Piece:
    """What one rank holds of one tensor at one moment."""

    moment: str
    name: str
    cover: str  # a digest of which elements those are
    share: float  # of all elements
    sketch: Array
    norm: float = 0.0
    is_constant: bool = False
    file: str = ""


@dataclass
class CallTree:
    """A call of a layer on one rank, or all its pooled calls."""

    layer: str
    started: float = 0.0  # the time, by which the calls of a pipeline's stages are put in order
    events: list[Event] = field(default_factory=list)  # as it is entered, and as it is left
    children: list["CallTree"] = field(default_factory=list)


@dataclass
class Report:
    """One step on one rank. Its trace has neither sketches nor events, and only that rank."""

    trace: Trace
    rank: int = 0
    world: int = 1
    calls: list[CallTree] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    trained: list[str] = field(default_factory=list)  # the tensors that have a gradient


_KINDS = (Layer, Tensor, Value, Event, Replica, Trace, RankFacts, Link, TracePlan, Piece, CallTree)
KINDS = {each.__name__: each for each in (*_KINDS, Report, Fit, Block, Columns)}
TAG = "<kind>"


def report_file(folder: Path, what: int | str, rank: int | str) -> Path:
    """`what` is the index of a step, or EVALUATION."""
    return folder / f"trace-{what}-{rank}.json"


def write(path: Path, content: Report | TracePlan) -> None:
    path.write_text(json.dumps(content, default=_encoded))


def read(path: Path) -> Any:
    return json.loads(path.read_text(), object_hook=_decoded)


def _encoded(value: Any) -> dict[str, Any]:
    if is_dataclass(value):
        return {TAG: type(value).__name__, **vars(value)}
    return {TAG: "sketch", "bytes": base64.b64encode(value.tobytes()).decode()}


def _decoded(fields: dict[str, Any]) -> Any:
    kind = fields.pop(TAG, None)
    if kind == "sketch":
        return np.frombuffer(base64.b64decode(fields["bytes"]))
    return KINDS[kind](**fields) if kind else fields
