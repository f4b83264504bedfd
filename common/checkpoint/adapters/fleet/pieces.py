"""What the steps of a join hand to each other, and what they have to report."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint.adapters.fleet.records import Records
from sameloss.common.checkpoint.adapters.replicas import Replicas, are_equal
from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.checkpoint.mapping.storage import Storage

WEIGHT = ""  # among a parameter's slots


class Piece(NamedTuple):
    file: Path  # the first one, if it is joined from several
    tensor: StoredTensor
    sources: tuple[tuple[Path, str], ...]  # the entries of the files that it stands for


class Place(NamedTuple):
    pp: int = 0
    tp: int = 0
    dp: int = 0
    shard: int = 0


@dataclass
class Rank:
    """The tensors of one process."""

    weights: dict[str, Piece] = field(default_factory=dict)  # by the model's names
    own_names: dict[str, str] = field(default_factory=dict)  # such as `linear_0.w_0`
    state: dict[str, Piece] = field(default_factory=dict)  # such as `linear_0.w_0_moment1_0`


@dataclass
class Parameter:
    """A weight or buffer with the optimizer's state for it: one TP rank's, or all of it."""

    names: list[str]  # several if it is tied
    own: str
    shape: Shape
    slots: dict[str, Piece] = field(default_factory=dict)
    is_distributed: bool | None = None

    def label(self, slot: str) -> str:
        return f"{self.names[0]}.{slot}_0" if slot else self.names[0]


@dataclass
class Job:
    """The join of one model and its optimizer."""

    folder: Path
    storage: Storage
    records: Records
    replicas: Replicas = field(default_factory=Replicas)
    notes: list[str] = field(default_factory=list)
    unjoined: list[str] = field(default_factory=list)
    # What is not joined, by the reason and by whether it is only the optimizer's state.
    left: dict[tuple[str, bool], dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    dropped: list[Piece] = field(default_factory=list)  # copies that nothing reads
    shards: int = 1  # the sharding degree

    def leave(self, name: str, reason: str) -> None:
        self.left[reason, False][name] = None

    def leave_state(self, name: str, reason: str) -> None:
        self.left[reason, True][name] = None

    def one_of(self, name: str, copies: Sequence[Piece]) -> Piece:
        return joined(copies, self.replicas.one_of(name, [each[:2] for each in copies]))


def joined(pieces: Sequence[Piece], tensor: StoredTensor) -> Piece:
    return Piece(pieces[0].file, tensor, tuple(s for each in pieces for s in each.sources))


def is_scalar(slot: str) -> bool:
    """Whether a slot is one number for all of its parameter, of which each piece has a copy."""
    return slot.endswith(("_pow_acc", "_pow", "mu_product", "rho"))


def is_statistic(name: str) -> bool:
    """Whether it is a batch norm's, which Paddle does not keep equal between replicas."""
    return name.endswith(("._mean", "._variance"))


def are_same(one: StoredTensor, other: StoredTensor) -> bool:
    """Compare tensors that probably differ. Their first values mostly show that."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    a, b = (next(each.blocks(), np.empty(0)).tobytes() for each in (one, other))
    return a[: len(b)] == b[: len(a)] and are_equal(one, other)


def is_zero(tensor: StoredTensor) -> bool:
    return not any(block.any() for block in tensor.blocks())
