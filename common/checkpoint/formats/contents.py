"""A checkpoint as the reader of its format presents it, without the framework."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from sameloss.common.arrays import Array, Shape
from sameloss.common.checkpoint.formats.refusals import RefusedError
from sameloss.common.checkpoint.formats.views import (
    Computed,
    Extent,
    View,
    blocks_of,
    in_c_order,
    numpy_type,
    read_each,
)
from sameloss.common.errors import CheckpointError
from sameloss.common.state.regions import Region, Shard, covers, merge

MAX_JSON = 256 << 20


@dataclass(frozen=True)
class Inert:
    """Describes an object that a pickle would have made."""

    text: str

    def __repr__(self) -> str:
        return self.text


class Placeholder(Inert):
    """Describes a tensor that was saved without values, such as one on the meta device."""


Scalar = bool | int | float | str | None
Value = Scalar | list[Scalar] | Inert


@dataclass(frozen=True)
class StoredShard:
    region: Region
    array: View | Computed

    def __post_init__(self) -> None:
        if isinstance(self.array, View) and math.prod(self.array.shape) != self.region.size:
            raise CheckpointError(f"{self.array.extent.path} holds a shard of the wrong size")


@dataclass(frozen=True)
class StoredTensor:
    dtype: str
    shape: Shape
    shards: tuple[StoredShard, ...]  # several have the same region if ranks saved copies

    @classmethod
    def of(cls, view: View) -> StoredTensor:
        return cls(view.dtype, view.shape, (StoredShard(Region.all_of(view.shape), view),))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * numpy_type(self.dtype).itemsize

    @property
    def by_region(self) -> dict[Region, StoredShard]:
        return {each.region: each for each in reversed(self.shards) if each.region.size}

    def read(self) -> Array:
        if not self.size:
            return np.empty(self.shape, numpy_type(self.dtype))
        regions, shards = zip(*self.by_region.items(), strict=True)
        values = read_each([shard.array for shard in shards])
        shaped = (Shard("", regions[at], each.reshape(regions[at].shape)) for at, each in values)
        return merge(shaped if len(regions) == 1 else chain.from_iterable(map(_by_rows, shaped)))

    def blocks(self) -> Iterator[Array]:
        """The values in C order. Only a tensor that is not split by rows is read whole."""
        shards = self.by_region.values()
        if any(each.region.start is None for each in shards):
            yield from blocks_of(self.read())
        else:
            for shard in sorted(shards, key=lambda each: each.region.start or 0):
                yield from shard.array.blocks()

    def has_same_bits(self, other: StoredTensor) -> bool:
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        return self.digest() == other.digest()

    def digest(self) -> bytes:
        """Two tensors may come in blocks of different sizes, which a hash does not notice."""
        summed = hashlib.sha256()
        for block in self.blocks():
            summed.update(block.view(np.uint8).data)
        return summed.digest()


def _by_rows(shard: Shard) -> Iterator[Shard]:
    """Cut a shard whose values are transposed into runs of rows that are quick to copy."""
    region, values = shard.region, shard.values
    if values.ndim < 2 or values.strides[-1] == values.itemsize:
        yield shard
        return
    for at, rows in in_c_order(values):
        offset = (region.offset[0] + at, *region.offset[1:])
        yield Shard("", replace(region, offset=offset, box=rows.shape), rows)


@dataclass(frozen=True)
class Piece:
    """What one rank's file has of a tensor that knows its place, such as a DTensor."""

    dtype: str
    whole: Shape
    boxes: dict[Region, StoredTensor] = field(default_factory=dict)
    ranks: int = 1  # how many share the tensor
    place: Shape = ()  # this rank's among them
    with_stages: int = 0  # the ranks of all stages, if it is known to be in a pipeline
    obstacle: str = ""  # why its values cannot be placed


@dataclass
class Contents:
    """Tensors and plain values, under the checkpoint's own names."""

    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    values: dict[str, Value] = field(default_factory=dict)
    files: dict[Path, str] = field(default_factory=dict)  # each with the name of its format
    records: list[Extent] = field(default_factory=list)  # all that have a checksum
    notes: list[str] = field(default_factory=list)
    # How the names start in each dictionary that holds tensors, as `model.` in {"model": {...}}.
    containers: set[str] = field(default_factory=set)
    paddle_names: dict[str, str] = field(default_factory=dict)  # such as `linear_0.w_0`
    unset: set[Extent] = field(default_factory=set)  # may be padding, with whatever was in memory
    # These are about one file or index, so `add` does not pass them on.
    empty_mappings: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)  # tensors that two shards disagree on
    pieces: dict[str, Piece] = field(default_factory=dict)

    def free_name(self, name: str) -> str:
        """Make a name unique, since two paths into nested data may spell one, as 3 and "3" do."""
        while name in self.tensors or name in self.values:
            name += f"#{len(self.tensors) + len(self.values)}"
        return name

    def add(self, part: Contents, prefix: str = "") -> None:
        for name, tensor in part.tensors.items():
            self.tensors[self.free_name(prefix + name if name else prefix[:-1])] = tensor
        for name, value in part.values.items():
            self.values[self.free_name(prefix + name if name else prefix[:-1])] = value
        self.containers |= {prefix + each for each in ("", *part.containers)}
        self.paddle_names |= {prefix + name: own for name, own in part.paddle_names.items()}
        self.unset |= part.unset
        self.files |= part.files
        self.records += part.records
        self.notes += part.notes

    def add_shard(self, part: Contents) -> None:
        """Add one of the files that a state is cut into. Each may repeat the same metadata."""
        known = self.values
        new = {n: v for n, v in part.values.items() if n not in known or known[n] != v}
        self.add(replace(part, values=new))

    def require_complete(self, folder: Path) -> None:
        for name, tensor in self.tensors.items():
            if tensor.size and not covers(shard.region for shard in tensor.shards):
                raise CheckpointError(f"{folder} lacks a shard of {name}")


def scalar(value: Callable[[], int]) -> StoredTensor:
    """Make a stored integer whose value is computed only when it is read."""
    shard = StoredShard(Region.all_of(()), Computed(lambda: np.array(value(), np.int64)))
    return StoredTensor("int64", (), (shard,))


def containers_of(paths: Any) -> set[str]:
    """Read the table in which a distributed checkpoint has the nested keys behind each name."""
    known = paths.items() if isinstance(paths, dict) else ()
    return {name.removesuffix(str(keys[-1])) for name, keys in known if isinstance(keys, tuple)}


def beside(index: Path, name: str) -> Path:
    """The file that an index names, which must be in the index's folder or below it."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise CheckpointError(f"{index} points outside its folder, to {name}")
    if not (index.parent / name).is_file():
        raise CheckpointError(f"{index.parent / name} is missing")
    return index.parent / name


def load_json(path: Path) -> Any:
    """Parse a file of JSON, unless it is over the limit."""
    if path.stat().st_size > MAX_JSON:
        raise RefusedError(f"{path} is not read: it is JSON of over {MAX_JSON >> 20} MiB")
    return json.loads(path.read_bytes())


def head(path: Path, size: int = 64) -> bytes:
    """The first bytes of a file, by which its format is recognised."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)
