"""Reads what `torch.save` wrote: a zip, or the older row of pickles and storages."""

import io
import pickletools
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from sameloss.common.checkpoint.formats.contents import Contents, head
from sameloss.common.checkpoint.formats.foreign import ZIP, refuse_other_torch_zip
from sameloss.common.checkpoint.formats.nesting import Flattener
from sameloss.common.checkpoint.formats.refusals import (
    RefusedError,
    UnsupportedError,
    foreign_format,
)
from sameloss.common.checkpoint.formats.torch_tensors import TensorFinder, storage_type
from sameloss.common.checkpoint.formats.unpickling import Window, text, unpickle
from sameloss.common.checkpoint.formats.views import Extent, numpy_type, reading
from sameloss.common.errors import CheckpointError

OLD_MAGIC = 0x1950A86A20F9469CFC6C
SHARDS = "An entry with `part_of` is one rank's part of a tensor."


def recognises(path: Path) -> bool:
    start = head(path)
    if start.startswith(ZIP):  # Torch's zips start with the pickle, a storage or the version
        with path.open("rb") as file:
            first = file.read(30 + int.from_bytes(start[26:28], "little"))
        return first.endswith((b"/data.pkl", b"/version")) or b"/data/" in first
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
        finder = TensorFinder(storages)
        contents = Flattener(part, finder.find, finder.pieces).flatten(saved)
    if finder.has_shards:
        contents.notes.append(SHARDS)
    contents.files[part.path] = "torch.save" if is_zip else "torch.save (no zip)"
    contents.records = [each for each in records if each.crc is not None]
    return contents


def _zip(window: Window, path: Path) -> tuple[Any, dict[str, Extent], list[Extent]]:
    members = {m.filename.partition("/")[2]: m for m in zipfile.ZipFile(window).infolist()}
    refuse_other_torch_zip(path, members)
    if "data.pkl" not in members:
        if not {"version", "byteorder"} <= members.keys():
            raise foreign_format(path, "a zip archive")
        raise CheckpointError(f"{path} has no data.pkl: the save is unfinished")
    has_crcs = members["data.pkl"].CRC != 0  # `set_crc32_options(False)` leaves them all 0
    records = {}
    for name, member in members.items():
        if member.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedError("it is a compressed zip, which `torch.save` does not write")
        window.seek(member.header_offset)
        header = window.read(30)
        start = window.at + sum(int.from_bytes(header[n : n + 2], "little") for n in (26, 28))
        if not header.startswith(ZIP) or start + member.file_size > window.end:
            raise ValueError(f"its record {name} is not where it should be")
        records[name] = Extent(path, start, member.file_size, member.CRC if has_crcs else None)
    if sum(each.length for each in records.values()) > window.end - window.start:
        raise ValueError("its records overlap")
    order, pickled = records.get("byteorder"), records["data.pkl"]
    _require_little_endian(not order or order.read(0, order.length).tobytes() == b"little")
    pickled.verify()
    storages = {n.removeprefix("data/"): r for n, r in records.items() if n.startswith("data/")}
    if {each.crc for each in storages.values() if each.length} == {0}:
        raise UnsupportedError("Torch saved it under `skip_data`, which leaves out the values")
    try:
        saved = unpickle(Window(window.file, pickled.offset, pickled.length), path)
    except CheckpointError as error:
        if isinstance(error, RefusedError) or not has_crcs:
            raise
        # The checksum has shown that these are the bytes that Torch wrote.
        raise UnsupportedError("sameloss cannot follow its pickle") from None
    return saved, storages, list(records.values())


def _old(window: Window, path: Path) -> tuple[Any, dict[str, Extent], list[Extent]]:
    """Each storage follows the pickles, with its count of elements but not their size."""
    window.seek(0)
    if not _starts_as_old(window.read(64)):
        raise CheckpointError(f"{path} is damaged: what `torch.save` wrote is not there")
    window.seek(0)
    _, _, system = (unpickle(window, path) for _ in range(3))
    _require_little_endian(system["little_endian"])
    ids: list[Any] = []
    saved, keys, storages = unpickle(window, path, ids=ids), unpickle(window, path), {}
    types = {text(each[2]): storage_type(each[1]) for each in ids if each[0] == "storage"}
    for key in map(text, keys):
        count = window.read(8)
        length = int.from_bytes(count, "little") * numpy_type(types[key]).itemsize
        if len(count) < 8 or window.at + length > window.end:
            raise EOFError
        storages[key] = Extent(path, window.at, length)
        window.seek(length, io.SEEK_CUR)
    return saved, storages, []


def _require_little_endian(is_little: bool) -> None:
    if not is_little:
        raise UnsupportedError("it is big-endian")
