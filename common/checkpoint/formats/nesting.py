"""Flattens what a pickle or JSON holds into tensors and plain values, under dotted names."""

import hashlib
import math
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from sameloss.common.checkpoint.formats.contents import Contents, Inert, Piece, StoredTensor, Value
from sameloss.common.checkpoint.formats.refusals import UnsupportedError
from sameloss.common.checkpoint.formats.unpickling import Record
from sameloss.common.checkpoint.formats.views import MAX_AXES, Extent, View, numpy_type

MAX_DEPTH = 100
# A pickle can repeat one object endlessly. These bound what a file may unfold to: in characters
# of names and values, and in bytes of tensors.
GROWTH, MAX_TEXT, SPARE_TEXT, SPARE_BYTES = 100, 1 << 29, 1 << 22, 1 << 30
_NUMPY = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(_reconstruct|scalar|_frombuffer)")
_SETS = ("builtins.set", "builtins.frozenset")
# What a framework's record stands for: a tensor, a description, or its parts by their keys.
Found = View | Inert | dict[Any, Any] | None


def _is_scalar(value: Any) -> bool:
    is_short = isinstance(value, int) and value.bit_length() < 4096
    return is_short or value is None or isinstance(value, float | str)


def as_extent(raw: Any, like: Extent) -> Extent | None:
    """A string of bytes, in whichever way a pickle's protocol spells it."""
    if isinstance(raw, Record) and raw.name in ("_codecs.encode", "builtins.bytes"):
        raw = raw.arguments[0] if raw.arguments else b""
    raw = raw.encode("latin1") if isinstance(raw, str) else raw
    if isinstance(raw, bytes):
        return Extent(like.path, 0, len(raw), content=raw)
    return raw if isinstance(raw, Extent) else None


def numpy_array(record: Any, source: Extent) -> View | None:
    """The array or scalar that a record stands for, if it is one of numbers."""
    if not (isinstance(record, Record) and (how := _NUMPY.fullmatch(record.name))):
        return None
    shape: tuple[int, ...]
    axes: Any = None
    if how[1] == "scalar":
        (kind, raw), shape, by_column = record.arguments, (), False
    elif how[1] == "_frombuffer":
        raw, kind, shape, order = record.arguments[:4]
        axes = record.arguments[4] if order == "K" else None
        by_column = order == "F"
    else:
        _, shape, kind, by_column, raw = record.state
    if not re.fullmatch(r"[biufc]\d{1,2}", kind.arguments[0]):
        return None
    if not (extent := as_extent(raw, source)):
        raise ValueError("an array has no bytes")
    if len(shape) > MAX_AXES:
        raise UnsupportedError(f"an array has over {MAX_AXES} axes")
    shape, strides = tuple(map(int, shape)), None
    if by_column:
        strides = tuple(math.prod(shape[:n]) for n in range(len(shape)))
    elif axes:  # it is stored in C's order, and then transposed to these
        strides = tuple(math.prod(shape[n + 1 :]) for n in axes)
        shape = tuple(shape[n] for n in axes)
    swap = np.ndarray.byteswap if kind.state[1] == ">" else None
    view = View(extent, np.dtype(kind.arguments[0]).name, shape, strides, 0, swap)
    if view.nbytes != extent.length:
        raise ValueError("an array has too many bytes")
    return view


class Flattener:
    """Lists nested data, saved in `source`, by name. `tensor_of` finds a framework's tensors.

    It adds to `pieces`, by the record's id, where the values of a rank's tensor belong.
    """

    def __init__(
        self,
        source: Extent,
        tensor_of: Callable[[Any], Found],
        pieces: Mapping[int, Piece] = MappingProxyType({}),
    ) -> None:
        self.contents, self.source, self.tensor_of = Contents(), source, tensor_of
        self._pieces = pieces
        self._text = min(SPARE_TEXT + GROWTH * source.length, MAX_TEXT)
        self._bytes = SPARE_BYTES + GROWTH * source.length
        self._parents: list[int] = []

    def flatten(self, saved: Any) -> Contents:
        self._visit("", saved)
        return self.contents

    def _spend(self, text: int, nbytes: int = 0) -> None:
        self._text, self._bytes = self._text - text - 40, self._bytes - nbytes
        if min(self._text, self._bytes) < 0 or len(self._parents) > MAX_DEPTH:
            raise UnsupportedError("it nests or repeats its contents too often")

    def _put(self, name: str, value: Value) -> None:
        parts = value if isinstance(value, list) else [value]
        self._spend(sum(len(each) if isinstance(each, str) else 8 for each in parts))
        self.contents.values[self.contents.free_name(name)] = value

    def _visit(self, name: str, saved: Any) -> None:
        self._spend(len(name))
        if _is_scalar(saved):
            self._put(name, saved)
        elif id(saved) in self._parents:
            self._put(name, Inert("what holds it"))
        elif isinstance(found := self.tensor_of(saved), Inert):
            self._put(name, found)
        elif isinstance(saved, Inert):
            self._put(name, saved)
        elif isinstance(view := found or numpy_array(saved, self.source), View):
            self._spend(0, view.nbytes)
            if getattr(saved, "name", "").endswith(".scalar") and "complex" not in view.dtype:
                self._put(name, view.read().view(numpy_type(view.dtype)).item())
            else:
                name = self.contents.free_name(name)
                self.contents.tensors[name] = StoredTensor.of(view)
                if isinstance(saved, tuple):  # Paddle saves a nested tensor after its own name
                    self.contents.paddle_names[name] = saved[0]
        elif extent := as_extent(saved, self.source):
            self._spend(0, extent.length)
            digest = hashlib.sha256(extent.read(0, extent.length).data).hexdigest()
            self._put(name, Inert(f"{extent.length:,} bytes with SHA-256 {digest}"))
        else:
            self._parents.append(id(saved))
            if isinstance(saved, dict) and name:
                self.contents.containers.add(f"{name}.")
            for key, child in self._children(name, found or saved):
                text = "" if key is ... else self._key(key)
                self._visit(f"{name}.{text}" if name and text else name + text, child)
            self._parents.pop()
        if piece := self._pieces.get(id(saved)):
            self._spend(40 * len(piece.boxes))
            self.contents.pieces[name] = piece

    def _key(self, key: Any) -> str:
        if isinstance(key, tuple):
            return f"({', '.join(map(self._key, key))})"
        if isinstance(key, Record):  # such as an enum's member
            return f"{key.name}{[each for each in key.arguments[:9] if _is_scalar(each)]}"[:200]
        return str(key)[:1000] if _is_scalar(key) else getattr(key, "name", type(key).__name__)

    def _children(self, name: str, saved: Any) -> list[tuple[Any, Any]]:
        """The parts to go on with, each by its key. With the key `...`, a part keeps the name."""
        if isinstance(saved, Record) and saved.name in _SETS:
            saved = sorted(saved.arguments[0], key=self._key)
        elif isinstance(saved, Record) and saved.name == "torch.Size":
            saved = saved.arguments[0]
        elif isinstance(saved, set | frozenset):
            saved = sorted(saved, key=self._key)
        if isinstance(saved, dict):
            if not saved:
                self.contents.empty_mappings.append(name)
            return list(saved.items())
        if isinstance(saved, list | tuple):
            if not all(map(_is_scalar, saved)):
                return list(enumerate(saved))
            self._put(name, list(saved))
        elif isinstance(saved, Record):
            return self._parts_of(name, saved)
        elif isinstance(saved, int):
            self._put(name, Inert(f"{saved:#x}"))
        else:  # a class or a function
            self._put(name, Inert(getattr(saved, "name", "a function")))
        return []

    def _parts_of(self, name: str, record: Record) -> list[tuple[Any, Any]]:
        arguments, parts = record.arguments, list(record.items.items())
        if record.name == "copy_reg._reconstructor":
            arguments = arguments[2:]
        if all(map(_is_scalar, arguments)):
            if not parts:  # a kind of dictionary is named by its keys alone, like a plain one
                shown = ", ".join(map(repr, arguments))
                self._spend(len(shown))
                self._put(name, Inert(f"{record.name}({shown})"))
        elif len(arguments) == 1 and isinstance(arguments[0], dict):  # as a Counter's
            parts.append((..., arguments[0]))
        else:
            if not parts:
                self._put(name, Inert(f"{record.name}(…)"))
            parts += enumerate(arguments)
        if record.state is not None:
            parts.append((... if isinstance(record.state, dict) else "state", record.state))
        return parts
