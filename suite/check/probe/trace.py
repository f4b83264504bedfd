"""The files in which a trainer describes its first steps layer by layer, for `--against`.

They last for one check, so the probe's format number covers them.
"""

import base64
import json
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sameloss.common.arrays import Array
from sameloss.suite.live.protocol import Settings

PLAN, RATES = "plan.json", "rates.jsonl"


@dataclass
class TracePlan:
    """What the tracer does in one run. By default it only records the first step."""

    steps: int = 1
    passes: int = 0  # the backward passes of a step, after the last of which gradients are whole
    store: str = ""  # the folder of the original's whole weights and gradients
    slots: dict[str, int] = field(default_factory=dict)  # each tensor's number in the store
    fills_store: bool = False  # otherwise its updates take their gradients from the store
    same_start: bool = False  # whether the starting weights go through the store too
    perturbation: float = 0.0  # moves each starting weight by this share, rounded up to whole ulps
    seed: int = 0  # of the directions in which they move
    swaps_axes: bool = False


@dataclass
class Layer:
    kind: str  # its class
    site: str  # the file and line that built it
    code: str  # those of its `forward`
    settings: Settings


@dataclass
class Tensor:
    """A parameter or buffer, or a run of rows of a fused one."""

    shape: list[int]
    dtype: str
    layer: str
    first_name: str  # a tied tensor has several
    is_buffer: bool
    is_trained: bool


@dataclass
class Value:
    """One input or output of a call."""

    shape: list[int]
    is_float: bool
    sketch: Array
    swapped: Array | None = None  # with its first two axes swapped, as without `batch_first`


@dataclass
class Event:
    """A layer is entered or left."""

    layer: str
    leaves: bool
    draws: int  # counts the events before which the framework drew random numbers
    values: list[Value]


@dataclass
class Trace:
    """One step. The sketches of tensors go by their first names."""

    framework: str = ""
    obstacle: str = ""  # why nothing could be traced
    unwatched: str = ""  # why calls are missing
    layers: dict[str, Layer] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    before: dict[str, Array] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)  # up to the first backward pass
    draws: int = 0  # by then
    passes: int = 0
    gradients: dict[str, Array | None] = field(default_factory=dict)  # a sparse one is left out
    rules: dict[str, Settings] = field(default_factory=dict)
    after: dict[str, Array] = field(default_factory=dict)


KINDS = {each.__name__: each for each in (TracePlan, Layer, Tensor, Value, Event, Trace)}
TAG = "<kind>"


def step_file(folder: Path, index: int) -> Path:
    return folder / f"trace-{index}.json"


def write(path: Path, content: Trace | TracePlan) -> None:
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
