"""Reads a distributed checkpoint (DCP) without PyTorch, one shard at a time."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint.formats import safetensors, torch_file
from sameloss.common.checkpoint.formats.contents import (
    Contents,
    StoredShard,
    StoredTensor,
    beside,
    containers_of,
    scalar,
)
from sameloss.common.checkpoint.formats.refusals import UnsupportedError
from sameloss.common.checkpoint.formats.unpickling import read_pickle, text
from sameloss.common.checkpoint.formats.views import MAX_AXES, Extent, View, reading
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.errors import CheckpointError
from sameloss.common.recording import state
from sameloss.common.spec.recipe import AVERAGE
from sameloss.common.state.regions import Region
from sameloss.common.state.slots import TORCH_SLOTS

METADATA = ".metadata"
FILE = re.compile(r"\.metadata|__(\d{1,7})(\.metadata|_\d+\.distcp)")


def recognises(path: Path) -> bool:
    return any(FILE.fullmatch(each.name) for each in path.glob("*"))


def read(path: Path) -> Contents:
    ranks = {each: m[1] for each in sorted(path.iterdir()) if (m := FILE.fullmatch(each.name))}
    if (path / METADATA).exists() or not any(each.suffix == METADATA for each in ranks):
        index = _Index(path / METADATA)
        contents = replace(index.read(), files=dict.fromkeys(ranks, "dcp"))
        for each in ranks:
            if each not in index.files and each.stat().st_size:
                contents.notes.append(f"Not read: {each}, which {METADATA} leaves out.")
        return contents
    # A save without collectives has metadata for each rank, and none for their number.
    contents = Contents(files=dict.fromkeys(ranks, "dcp (rank-local)"))
    count = 1 + max(map(int, ranks.values()))
    joined: dict[str, _Joined] = {}
    for rank in range(count):
        _join(contents, joined, _Index(path / f"__{rank}{METADATA}").read(), rank)
    contents.tensors |= {name: each.tensor() for name, each in joined.items()}
    if all(len(tensor.by_region) < 2 for tensor in contents.tensors.values()):
        contents.notes.append(
            f"It is rank-local, and does not record whether there were more ranks than {count}."
        )
    return contents


class _Joined:
    """The shards that the ranks so far have saved of one tensor."""

    def __init__(self, first: StoredTensor) -> None:
        self.first, self.shards, self.by_region = first, list(first.shards), first.by_region

    def add(self, tensor: StoredTensor) -> None:
        self.shards += tensor.shards
        for region, shard in tensor.by_region.items():
            self.by_region.setdefault(region, shard)

    def tensor(self) -> StoredTensor:
        return replace(self.first, shards=tuple(self.shards))


def _join(contents: Contents, joined: dict[str, _Joined], own: Contents, rank: int) -> None:
    """Add a rank's shards. What it saved differently under a name gets a name of its own."""
    contents.records += own.records
    contents.containers |= own.containers
    for name, value in own.values.items():
        if repr(contents.values.setdefault(name, value)) != repr(value):
            contents.values[f"{name}@rank{rank}"] = value
    for name, tensor in own.tensors.items():
        if not (known := joined.get(name)):
            contents.tensors[name], joined[name] = tensor, _Joined(tensor)
            continue
        theirs = known.by_region
        copies = ((each, theirs[each.region]) for each in tensor.shards if each.region in theirs)
        is_alike = (known.first.dtype, known.first.shape) == (tensor.dtype, tensor.shape)
        if is_alike and all(_are_equal(*pair) for pair in copies):
            known.add(tensor)
        else:
            added = {each.region: each for each in tensor.shards}
            others = tuple((theirs | added).values()) if is_alike else tensor.shards
            contents.tensors[f"{name}@rank{rank}"] = replace(tensor, shards=others)


def _are_equal(one: StoredShard, other: StoredShard) -> bool:
    pairs = zip(one.array.blocks(), other.array.blocks(), strict=True)
    return all(np.array_equal(a.view("u1"), b.view("u1")) for a, b in pairs)


class _Index:
    """One file of metadata, which says where each item is."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise CheckpointError(f"{path} is missing: the save is unfinished")
        self.path, self.contents, self.files = path, Contents(), {path}
        self.safetensors: dict[Path, dict[str, View]] = {}

    def read(self) -> Contents:
        with reading(self.path):
            metadata, places = read_pickle(self.path).state, {}
            for index, stored in metadata["storage_data"].items():
                offset = index.state.get("offset")
                places[text(index.state["fqn"]), offset and _size(offset)] = stored.state
                self._extent(stored.state)  # even an empty tensor's bytes must be there
            for name, entry in metadata["state_dict_metadata"].items():
                if entry.name.endswith("BytesStorageMetadata"):
                    self.contents.add(
                        self._item(name, self._extent(places[name, None])), f"{name}."
                    )
                else:
                    self._add_tensor(text(name), entry.state, places)
            self.contents.containers |= containers_of(metadata.get("planner_data"))
        return self.contents

    def _add_tensor(self, name: str, entry: dict[str, Any], places: dict[Any, Any]) -> None:
        shape, properties = _size(entry["size"]), entry["properties"].state
        dtype = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name
        dtype, shards, is_subclass = dtype.removeprefix("torch."), [], False
        for chunk in entry["chunks"]:
            region = Region(shape, _size(chunk.state["offsets"]), _size(chunk.state["sizes"]))
            if (place := places.get((name, region.offset))) and region.size:
                saved = self._shard(name, self._extent(place))
                if isinstance(saved, Contents):  # its parts cannot be joined with other shards'
                    where = "" if region.box == shape else f".at{list(region.offset)}"
                    self.contents.add(saved, f"{name}{where}.")
                    is_subclass = True
                elif saved.dtype != dtype:
                    raise ValueError(f"{name} is {saved.dtype} in its shard, and not {dtype}")
                else:
                    shards.append(StoredShard(region, saved))
        if shards or not is_subclass:
            self.contents.tensors[name] = StoredTensor(dtype, shape, tuple(shards))

    def _extent(self, place: dict[str, Any]) -> Extent:
        if place.get("transform_descriptors"):
            raise UnsupportedError("its shards are compressed")
        path, end = beside(self.path, place["relative_path"]), place["offset"] + place["length"]
        if (size := path.stat().st_size) < end:
            raise CheckpointError(f"{path} is truncated: {size} bytes, but needs {end}")
        self.files.add(path)
        return Extent(path, place["offset"], place["length"])

    def _shard(self, name: str, extent: Extent) -> View | Contents:
        """A plain tensor, or all that a subclass holds."""
        # In the safetensors form, all of a file's tensors point at its one header.
        if extent.path not in self.safetensors:
            is_one = safetensors.starts_one(extent.read(0, 9).tobytes())
            views = safetensors.read_views(extent.path, extent.offset)[0] if is_one else {}
            self.safetensors[extent.path] = views
        if views := self.safetensors[extent.path]:
            return views[name]
        item = self._item(name, extent)
        if "" not in item.tensors:
            return item
        self.contents.records += item.records
        view = item.tensors[""].shards[0].array
        assert isinstance(view, View)
        return view

    @staticmethod
    def _item(name: str, extent: Extent) -> Contents:
        try:
            return torch_file.read_part(extent)
        except CheckpointError as error:
            raise type(error)(f"{error}, in {name}") from None


def canonical(contents: Contents, manifest: Manifest) -> dict[str, StoredTensor]:
    found, slots = {}, {theirs: ours for ours, theirs in TORCH_SLOTS.items()}
    for key, tensor in contents.tensors.items():
        if key.startswith("model."):
            found[state.parameter_key(key.removeprefix("model."))] = tensor
        elif key.startswith(AVERAGE):
            found[state.parameter_key(key)] = tensor
        elif key.startswith("optimizer.state."):
            name, _, slot = key.removeprefix("optimizer.state.").rpartition(".")
            if slot == "step":
                tensor = scalar(partial(lambda count: int(count.read()), tensor))
            found[state.optimizer_key(name, slots.get(slot, slot))] = tensor
    return found


def _size(record: Any) -> Shape:
    sizes = tuple(map(int, record.arguments[0]))
    if len(sizes) > MAX_AXES:
        raise UnsupportedError(f"a tensor has over {MAX_AXES} axes")
    if not all(0 <= each < 1 << 48 for each in sizes):
        raise ValueError("a tensor has an impossible shape")
    return sizes
