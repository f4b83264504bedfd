"""The types that describe a family's parameters, so that no code has to guess from a name."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from sameloss.common.arrays import Shape

OUTPUTS, INPUTS = 0, 1  # the axes of a matrix, in the canonical order


class Sizes(Protocol):
    """What a family needs of a `Model`."""

    @property
    def family(self) -> str: ...
    @property
    def vocabulary(self) -> int: ...
    @property
    def hidden(self) -> int: ...
    @property
    def layers(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def key_heads(self) -> int: ...
    @property
    def head_size(self) -> int: ...
    @property
    def length(self) -> int: ...
    def __hash__(self) -> int: ...


class Parameter(NamedTuple):
    """One parameter, under its canonical name and in its canonical shape."""

    name: str
    shape: Shape
    split_axis: int | None = None  # the axis that tensor parallelism splits
    is_linear: bool = False  # a linear layer's matrix, which Paddle stores transposed
    decays: bool = True
    mean: float = 0.0  # the mean of its initial values


class Linear(NamedTuple):
    """A linear layer of a block."""

    inputs: int
    outputs: int
    biased: bool
    split_axis: int

    def parameters(self, prefix: str) -> Iterator[Parameter]:
        yield Parameter(f"{prefix}.weight", (self.outputs, self.inputs), self.split_axis, True)
        if self.biased:
            axis = 0 if self.split_axis == OUTPUTS else None
            yield Parameter(f"{prefix}.bias", (self.outputs,), axis, decays=False)
