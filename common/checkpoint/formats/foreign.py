"""Names the formats that we do not read, so that their files are not taken for damaged ones."""

import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

from sameloss.common.checkpoint.formats.contents import head
from sameloss.common.checkpoint.formats.refusals import RefusedError, foreign_format
from sameloss.common.checkpoint.formats.views import reading

ZIP = b"PK\x03\x04"
LFS_POINTER = b"version https://git-lfs"
SIGNATURES = {
    rb"\x93NUMPY": "a NumPy array (.npy)",
    rb"GGUF": "a GGUF file",
    rb"\x89HDF\r\n": "an HDF5 file",
    rb"....TFL3": "a LiteRT model",
}
# These formats have no signature, or that of any zip.
NAMES = {
    r".*\.npz": "a NumPy archive (.npz)",
    r".*\.keras": "a Keras model",
    r".*\.onnx": "an ONNX model",
    r".*model.*\.msgpack": "a Flax model",
    r".*\.data-\d{5}-of-\d{5}": "a TensorFlow checkpoint",
}
# These may hold anything, so `recognises` does not count them.
ARCHIVES = {
    rb"\x1f\x8b": "a gzip archive",
    rb"BZh": "a bzip2 archive",
    rb"\xfd7zXZ": "an xz archive",
    rb"\x28\xb5\x2f\xfd": "a Zstandard archive",
    rb"\x04\x22\x4d\x18": "an LZ4 archive",
    rb".{257}ustar": "a tar archive",
}
# A record that only this kind of zip has, below its top folder.
TORCH_ZIPS = {
    "constants.pkl": "a TorchScript archive (torch.jit.save)",
    "archive_format": "a PT2 archive (torch.export.save)",
    ".data/extern_modules": "a torch.package archive",
}


def recognises(path: Path) -> bool:
    return _name(path) is not None


def read(path: Path) -> NoReturn:
    if head(path).startswith(ZIP):
        _records(path)
    raise foreign_format(path, str(_name(path)))


def refuse_if_known(path: Path) -> None:
    """Name a file that no reader recognises, if it is an archive or stands in for its content."""
    start = head(path, 262)
    if start.startswith(LFS_POINTER):
        raise RefusedError(f"{path} is a Git LFS pointer: fetch the file with `git lfs pull`")
    if start.startswith(ZIP):
        records = _records(path)
        refuse_other_torch_zip(path, records)
        raise foreign_format(path, "a zip archive")
    if name := _by_signature(ARCHIVES, start):
        raise foreign_format(path, name)


def refuse_other_torch_zip(path: Path, records: Collection[str]) -> None:
    for record, name in TORCH_ZIPS.items():
        if record in records:
            raise foreign_format(path, name)


def _records(path: Path) -> set[str]:
    """A zip lists its records at its end, so this fails for one that is cut."""
    with reading(path), zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2] for name in archive.namelist()}


def _name(path: Path) -> str | None:
    start = head(path)
    if not start or start.startswith(LFS_POINTER):
        return None
    named = (name for pattern, name in NAMES.items() if re.fullmatch(pattern, path.name, re.I))
    return _by_signature(SIGNATURES, start) or next(named, None)


def _by_signature(names: dict[bytes, str], start: bytes) -> str | None:
    return next((name for mark, name in names.items() if re.match(mark, start, re.S)), None)
