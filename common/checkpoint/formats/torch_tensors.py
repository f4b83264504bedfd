"""Finds the tensors among the records of a pickle that `torch.save` wrote."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sameloss.common.arrays import Array, Shape
from sameloss.common.checkpoint.formats import torch_pieces
from sameloss.common.checkpoint.formats.contents import Inert, Piece, Placeholder
from sameloss.common.checkpoint.formats.nesting import Found
from sameloss.common.checkpoint.formats.refusals import UnsupportedError
from sameloss.common.checkpoint.formats.unpickling import Record, attributes, text
from sameloss.common.checkpoint.formats.views import Extent, View, numpy_type
from sameloss.common.state.dtypes import BITS

STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Bool": "bool",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
    "QUInt4x2": "quint4x2",
    "QUInt2x4": "quint2x4",
    "Untyped": "uint8",
}
TENSORS = tuple(f"torch._utils._rebuild_tensor{each}" for each in ("", "_v2", "_v3"))
# Their first argument is the tensor.
HOLDERS = tuple(
    f"torch._utils._rebuild_{each}"
    for each in ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
)
SUBCLASS = "torch._tensor._rebuild_from_type_v2"
WRAPPER = "torch._utils._rebuild_wrapper_subclass"
META = "torch._utils._rebuild_meta_tensor_no_storage"
LAZY = tuple(f"torch.nn.parameter.Uninitialized{each}" for each in ("Parameter", "Buffer"))
# For the types that are read as bits: what each deferred operation flips.
SIGN_BITS = {
    ("bfloat16", "neg"): 0x8000,
    ("complex32", "neg"): 0x8000_8000,
    ("complex32", "conj"): 0x8000_0000,
}


def storage_type(storage_class: Any) -> str:
    name = storage_class.name.rpartition(".")[2].removesuffix("Storage")
    if name not in STORAGES:
        raise UnsupportedError(f"a tensor is kept in {storage_class.name}")
    return STORAGES[name]


class TensorFinder:
    """Finds Torch's tensors. Other kinds, such as sparse, stay records that hold plain ones."""

    def __init__(self, storages: Mapping[str, Extent]) -> None:
        self.storages = storages
        self.has_shards = False  # whether it met one rank's part of a tensor
        self.pieces: dict[int, Piece] = {}  # by the id of each one's record

    def find(self, saved: Any) -> Found:
        if not isinstance(saved, Record):
            return None
        name, arguments = saved.name, saved.arguments
        if name in HOLDERS:
            found = self.find(arguments[0])
            if piece := self.pieces.get(id(arguments[0])):
                self.pieces[id(saved)] = piece
            return found
        if name == SUBCLASS:
            name, arguments, state = getattr(arguments[0], "name", ""), *arguments[2:4]
            if name == WRAPPER:
                return self._wrapper(saved, arguments, state)
        if name == META:
            return Placeholder(f"{_dtype(arguments[0])} {list(arguments[1])} on the meta device")
        if name in LAZY:
            return Placeholder("not initialized")
        if name == "persistent" and arguments[0][0] == "storage":
            dtype, extent = storage_type(arguments[0][1]), self.storages[text(arguments[0][2])]
            return View(extent, dtype, (extent.length // numpy_type(dtype).itemsize,))
        return self._plain(name, arguments) if name in TENSORS else None

    def _plain(self, name: str, arguments: tuple[Any, ...]) -> View | None:
        if not isinstance(storage := self.find(arguments[0]), View):
            return None
        _, first, shape, strides, *rest = arguments
        dtype = _dtype(rest[2]) if name.endswith("v3") else storage.dtype
        view = View(storage.extent, dtype, tuple(shape), tuple(strides), first)
        flags = rest[-1] if rest and isinstance(rest[-1], dict) else {}
        deferred = [each for each in ("conj", "neg") if flags.get(each)]
        if dtype in BITS and any((dtype, each) not in SIGN_BITS for each in deferred):
            raise UnsupportedError(f"a tensor of {dtype} has its {deferred[0]} bit set")
        return replace(view, then=partial(_resolved, dtype, deferred)) if deferred else view

    def _wrapper(self, saved: Record, arguments: tuple[Any, ...], state: Any) -> Found:
        """A subclass that keeps its values in other tensors."""
        kind, dtype = arguments[0].name.rpartition(".")[2], _dtype(arguments[1])
        shape = tuple(arguments[2])
        if kind == "ShardedTensor":
            return self._sharded(saved, dtype, shape, state)
        if kind == "DTensor":
            return self._distributed(saved, dtype, shape, attributes(state))
        return {...: Inert(f"{kind} of {dtype} {list(shape)}"), **attributes(state)}

    def _distributed(self, saved: Record, dtype: str, shape: Shape, own: dict[Any, Any]) -> Found:
        local, spec = self.find(own["_local_tensor"]), attributes(own["_spec"].state)
        self.pieces[id(saved)] = torch_pieces.of_dtensor(dtype, shape, local, spec)
        is_summand = any("Partial" in each.name for each in spec["placements"])
        if isinstance(local, View) and local.shape == shape and not is_summand:
            return local
        self.has_shards = True
        return {...: own["_local_tensor"], "part_of": shape, "placements": spec["placements"]}

    def _sharded(self, saved: Record, dtype: str, shape: Shape, state: Any) -> Found:
        own = [attributes(each.state) for each in state[0]]
        offsets = [tuple(map(int, attributes(e["metadata"].state)["shard_offsets"])) for e in own]
        shards = [(at, self.find(each["tensor"])) for at, each in zip(offsets, own, strict=True)]
        group = attributes(state[2].state)
        self.pieces[id(saved)] = torch_pieces.of_sharded_tensor(dtype, shape, shards, group)
        for _, local in shards:
            if isinstance(local, View) and local.shape == shape:
                return local
        self.has_shards = True
        parts = {f"at{list(at)}": each["tensor"] for at, each in zip(offsets, own, strict=True)}
        return {**parts, "part_of": shape}


def _dtype(saved: Any) -> str:
    return text(saved.name).removeprefix("torch.")


def _resolved(dtype: str, deferred: list[str], values: Array) -> Array:
    """Torch saves a conjugated or negated view as the values before that, with a flag."""
    for operation in deferred:
        if dtype in BITS:
            values = values ^ values.dtype.type(SIGN_BITS[dtype, operation])
        else:
            values = np.conj(values) if operation == "conj" else np.negative(values)
    return np.asarray(values)
