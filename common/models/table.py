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
    @property
    def tied(self) -> bool: ...
    @property
    def lora(self) -> int: ...
    @property
    def experts(self) -> int: ...
    @property
    def router(self) -> str: ...
    def __hash__(self) -> int: ...


class Parameter(NamedTuple):
    """One parameter or buffer, under its canonical name and in its canonical shape."""

    name: str
    shape: Shape
    split_axis: int | None = None  # the axis that tensor parallelism splits
    is_linear: bool = False  # a linear layer's matrix, which Paddle stores transposed
    decays: bool = True
    mean: float = 0.0  # the mean of its initial values
    is_token_table: bool = False  # it has a row for each token, and Paddle pads it for TP
    is_expert: bool = False  # its first axis counts the experts, and expert parallelism splits it
    is_buffer: bool = False  # training changes it, but no optimizer does
    trains: bool = True  # false for a buffer, and for what a recipe freezes


class Linear(NamedTuple):
    """A linear layer of a block."""

    inputs: int
    outputs: int
    biased: bool
    split_axis: int | None

    def parameters(self, prefix: str) -> Iterator[Parameter]:
        yield Parameter(f"{prefix}.weight", (self.outputs, self.inputs), self.split_axis, True)
        if self.biased:
            axis = 0 if self.split_axis == OUTPUTS else None
            yield Parameter(f"{prefix}.bias", (self.outputs,), axis, decays=False)
