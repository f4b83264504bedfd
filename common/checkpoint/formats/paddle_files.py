"""Reads the arrays in a file that `paddle.save` wrote."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.formats.unpickling import Extent, Record, reading, unpickle
from sameloss.common.checkpoint.tensorfile import TensorFile

ALLOWED = re.compile(
    r"paddle\.distributed\.(flex_checkpoint\.dcp|checkpoint)\.metadata\.\w+"
    r"|numpy\.(ndarray|dtype|_?core\.multiarray\.(_reconstruct|scalar))"
)
NAME_TABLE = "StructuredToParameterName@@"


def read_pickle(path: Path) -> Any:
    with reading(path), path.open("rb") as file:
        return unpickle(file, ALLOWED, path)


def integers(values: Iterable[Any]) -> tuple[int, ...]:
    """Stage 1 V2 writes some offsets as NumPy scalars, which unpickle to a type and its bytes."""
    return tuple(
        int(np.frombuffer(each.arguments[1], str(each.arguments[0].arguments[0]))[0])
        if isinstance(each, Record)
        else int(each)
        for each in values
    )


def read_arrays(path: Path, by_own_name: bool = False) -> dict[str, Any]:
    """Return a reader function for each array. Large arrays stay on disk until they are read."""
    with reading(path):
        if path.suffix == ".safetensors":
            return _safetensors(path)
        saved = read_pickle(path)
        own_names = saved.pop(NAME_TABLE, {})
        return {
            own_name if by_own_name else key: partial(_load, path, record)
            for key, own_name, record in _entries(saved, own_names)
        }


def _entries(saved: dict[str, Any], own_names: dict[str, str]) -> Iterator[tuple[str, str, Any]]:
    for key, value in saved.items():
        if isinstance(value, dict):  # master weights
            yield from _entries(value, {})
        elif isinstance(value, tuple):
            yield key, value[0], value[1]
        else:
            yield key, own_names.get(key, key), value


def _safetensors(path: Path) -> dict[str, Any]:
    file = TensorFile(path)
    return {key: partial(file.__getitem__, key) for key in file}


def _load(path: Path, record: Any) -> Array:
    with reading(path):
        _, shape, type_record, by_column, raw = record.state
        dtype = np.dtype(str(type_record.arguments[0]))
        if isinstance(raw, Extent):
            with path.open("rb") as file:
                file.seek(raw.offset)
                raw = file.read(raw.length)
        return np.frombuffer(raw, dtype).reshape(shape, order="F" if by_column else "C")
