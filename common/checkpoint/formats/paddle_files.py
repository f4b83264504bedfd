"""Reads what `paddle.save` wrote, which is a plain pickle with NumPy arrays in it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sameloss.common.checkpoint.formats import safetensors
from sameloss.common.checkpoint.formats.contents import Contents, StoredShard, StoredTensor, head
from sameloss.common.checkpoint.formats.nesting import Flattener, numpy_array
from sameloss.common.checkpoint.formats.refusals import foreign_format
from sameloss.common.checkpoint.formats.unpickling import Record, read_pickle, text
from sameloss.common.checkpoint.formats.views import Extent, View, reading
from sameloss.common.state.regions import Region

NAME_TABLE = "StructuredToParameterName@@"
SLICE_TABLE = "UnpackBigParamInfor@@"  # protocols 2 and 3 cut up a tensor of over 1 GiB
REBUILD = re.compile(r"paddle\..*\._rebuild_tensor")  # how `pickle.dump` saves a tensor


def recognises(path: Path) -> bool:
    """Whether it is a pickle. Protocols 0 and 1 have no signature, so there the name must tell."""
    start = head(path)
    if path.suffix.lower() in (".pkl", ".pickle") and re.match(rb"[(}\]]|c[\w.]+\n", start):
        return True
    return start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def read(path: Path) -> Contents:
    saved, whole = read_pickle(path), Extent(path, 0, path.stat().st_size)
    tables = saved if isinstance(saved, dict) else {}
    own_names, sliced = tables.pop(NAME_TABLE, {}), tables.pop(SLICE_TABLE, {})
    contents = Flattener(whole, partial(_tensor, whole)).flatten(saved)
    contents.paddle_names |= {text(name): text(own) for name, own in own_names.items()}
    for name, entry in sliced.items():
        region, start, shards = Region.all_of(entry["OriginShape"]), 0, []
        for part in map(contents.tensors.pop, entry["slices"]):
            flat, start = (start, start + part.size), start + part.size
            shards.append(StoredShard(replace(region, flat=flat), part.shards[0].array))
            contents.tensors[name] = StoredTensor(part.dtype, region.whole, tuple(shards))
    contents.files[path] = "pickle"
    return contents


def read_arrays(path: Path, by_own_name: bool = False) -> dict[str, View]:
    """The tensors of one rank's file, by their keys or by the names that Paddle gave them."""
    with reading(path):
        if safetensors.recognises(path):
            return safetensors.read_views(path)[0]
        saved, whole = read_pickle(path), Extent(path, 0, path.stat().st_size)
        return {
            own_name if by_own_name else key: view
            for key, own_name, value in _entries(saved, saved.pop(NAME_TABLE, {}))
            if (view := _tensor(whole, value))
        }


def _entries(saved: dict[str, Any], own_names: dict[str, str]) -> Iterator[tuple[str, str, Any]]:
    for key, value in saved.items():
        if key == "master_weights" and isinstance(value, dict):
            yield from _entries(value, {})
        else:
            yield key, value[0] if isinstance(value, tuple) else own_names.get(key, key), value


def _tensor(source: Extent, saved: Any) -> View | None:
    """A tensor is an array: alone, after its name, or as the argument of a call that makes it."""
    if isinstance(saved, Record) and saved.name == "torch.storage._load_from_bytes":
        raise foreign_format(source.path, "a plain pickle of Torch's tensors")
    if isinstance(saved, Record) and REBUILD.fullmatch(saved.name):
        view = numpy_array(saved.arguments[0], source)
        return view and replace(view, dtype=text(saved.arguments[1]))
    if isinstance(saved, tuple) and len(saved) == 2 and isinstance(saved[0], str):
        saved = saved[1]
    elif isinstance(saved, Record) and (saved.name, *saved.arguments[:1]) == (
        "builtins.eval",
        "data",
    ):
        saved = saved.arguments[1]["data"]
    if not (view := numpy_array(saved, source)):
        return None
    return replace(view, dtype="bfloat16") if view.dtype == "uint16" else view  # as Paddle does
