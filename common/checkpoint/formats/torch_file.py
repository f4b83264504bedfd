"""Reads what `torch.save` wrote: a zip, or the older row of pickles and storages."""

import io
import pickletools
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sameloss.common.checkpoint.formats.arrays import Extent, View, numpy_type, reading
from sameloss.common.checkpoint.formats.contents import Contents, head
from sameloss.common.checkpoint.formats.nesting import Flattener
from sameloss.common.checkpoint.formats.unpickling import Record, Window, text, unpickle
from sameloss.common.errors import CheckpointError

ZIP = b"PK\x03\x04"
OLD_MAGIC = 0x1950A86A20F9469CFC6C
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
    "Untyped": "uint8",
}
TENSORS = tuple(f"torch._utils._rebuild_tensor{each}" for each in ("", "_v2", "_v3"))
PARAMETERS = tuple(f"torch._utils._rebuild_parameter{each}" for each in ("", "_with_state"))
SUBCLASS = "torch._tensor._rebuild_from_type_v2"


def recognises(path: Path) -> bool:
    start = head(path)
    if start.startswith(ZIP):  # Torch writes the pickle first, or else the records of TorchScript
        with path.open("rb") as file:
            first = file.read(30 + int.from_bytes(start[26:28], "little"))
        return first.endswith(b"/data.pkl") or b"/data/" in first
    return _starts_as_old(start)


def _starts_as_old(start: bytes) -> bool:
    with suppress(ValueError):
        return any(argument == OLD_MAGIC for _, argument, _ in pickletools.genops(start))
    return False


def read(path: Path) -> Contents:
    return read_part(Extent(path, 0, path.stat().st_size))


def read_part(part: Extent) -> Contents:
    """Read one saved object, which in a DCP shard is one of many."""
    with reading(part.path), part.path.open("rb") as file:
        window = Window(file, part.offset, part.length)
        is_zip = window.read(4) == ZIP
        saved, storages, records = (_zip if is_zip else _old)(window, part.path)
        contents = Flattener(part, partial(_tensor, storages)).flatten(saved)
    contents.files[part.path] = "torch.save" if is_zip else "torch.save (no zip)"
    contents.records = [each for each in records if each.crc is not None]
    return contents


def _zip(window: Window, path: Path) -> tuple[Any, dict[str, Extent], list[Extent]]:
    members = {m.filename.partition("/")[2]: m for m in zipfile.ZipFile(window).infolist()}
    has_crcs = members["data.pkl"].CRC != 0  # `set_crc32_options(False)` leaves them all 0
    records = {}
    for name, member in members.items():
        if member.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(f"{path} is compressed, which `torch.save` does not do")
        window.seek(member.header_offset)
        header = window.read(30)
        start = window.at + sum(int.from_bytes(header[n : n + 2], "little") for n in (26, 28))
        if not header.startswith(ZIP) or start + member.file_size > window.end:
            raise ValueError(f"its record {name} is not where it should be")
        records[name] = Extent(path, start, member.file_size, member.CRC if has_crcs else None)
    if sum(each.length for each in records.values()) > window.end - window.start:
        raise ValueError("its records overlap")
    order, pickled = records.get("byteorder"), records["data.pkl"]
    _require_little_endian(not order or order.read(0, order.length).tobytes() == b"little", path)
    pickled.verify()
    saved = unpickle(Window(window.file, pickled.offset, pickled.length), path)
    storages = {n.removeprefix("data/"): r for n, r in records.items() if n.startswith("data/")}
    return saved, storages, list(records.values())


def _old(window: Window, path: Path) -> tuple[Any, dict[str, Extent], list[Extent]]:
    """Each storage follows the pickles, with its count of elements but not their size."""
    window.seek(0)
    if not _starts_as_old(window.read(64)):
        raise CheckpointError(f"{path} is damaged: what `torch.save` wrote is not there")
    window.seek(0)
    _, _, system = (unpickle(window, path) for _ in range(3))
    _require_little_endian(system["little_endian"], path)
    ids: list[Any] = []
    saved, keys, storages = unpickle(window, path, ids=ids), unpickle(window, path), {}
    types = {text(each[2]): _type_of(each[1]) for each in ids if each[0] == "storage"}
    for key in map(text, keys):
        count = window.read(8)
        length = int.from_bytes(count, "little") * numpy_type(types[key]).itemsize
        if len(count) < 8 or window.at + length > window.end:
            raise EOFError
        storages[key] = Extent(path, window.at, length)
        window.seek(length, io.SEEK_CUR)
    return saved, storages, []


def _require_little_endian(is_little: bool, path: Path) -> None:
    if not is_little:
        raise CheckpointError(f"{path} is big-endian, which sameloss cannot read")


def _type_of(storage_class: Any) -> str:
    return STORAGES[storage_class.name.rpartition(".")[2].removesuffix("Storage")]


def _tensor(storages: Mapping[str, Extent], saved: Any) -> View | None:
    """Other kinds of tensor, such as sparse ones, are records with plain tensors in them."""
    if not isinstance(saved, Record):
        return None
    name, arguments = saved.name, saved.arguments
    if name in PARAMETERS:
        return _tensor(storages, arguments[0])
    if name == SUBCLASS and getattr(arguments[0], "name", "") in TENSORS:
        name, arguments = arguments[0].name, arguments[2]
    if name == "persistent" and arguments[0][0] == "storage":
        kind, key = arguments[0][1], text(arguments[0][2])
        count = storages[key].length // numpy_type(_type_of(kind)).itemsize
        return View(storages[key], _type_of(kind), (count,))
    if name not in TENSORS or not (storage := _tensor(storages, arguments[0])):
        return None
    _, first, shape, strides, *rest = arguments
    dtype = rest[2].name.removeprefix("torch.") if name.endswith("v3") else storage.dtype
    view = View(storage.extent, dtype, tuple(shape), tuple(strides), first)
    flags = rest[-1] if rest and isinstance(rest[-1], dict) else {}
    if flags.get("conj") or flags.get("neg"):  # Torch defers these two operations
        return replace(view, then=np.conj if flags.get("conj") else np.negative)
    return view
