"""Reads what each rank wrote through DCP's Hugging Face writer, before any consolidation."""

import json
from pathlib import Path

from sameloss.common.checkpoint.formats import safetensors
from sameloss.common.checkpoint.formats.contents import Contents, StoredShard, StoredTensor
from sameloss.common.checkpoint.formats.views import View, reading
from sameloss.common.state.regions import Region

FILES = "shard-[0-9]*-model-*.safetensors"


def recognises(path: Path) -> bool:
    return any(path.glob(FILES))


def read(path: Path) -> Contents:
    parts: dict[str, list[tuple[tuple[int, ...], View]]] = {}
    contents = Contents(files=dict.fromkeys(sorted(path.glob(FILES)), "DCP's Hugging Face shards"))
    for file in contents.files:
        views, metadata = safetensors.read_views(file)
        with reading(file):
            places = json.loads(metadata["DCP_SHARDING_INFO"])
            for name, view in views.items():
                offset = tuple(map(int, places[name]["saved_offsets"]))
                parts.setdefault(name, []).append((offset, view))
    for name, own in parts.items():
        ends = ([a + n for a, n in zip(offset, view.shape, strict=True)] for offset, view in own)
        shape = tuple(map(max, zip(*ends, strict=True)))
        shards = (StoredShard(Region(shape, offset, view.shape), view) for offset, view in own)
        (dtype,) = {view.dtype for _, view in own}
        contents.tensors[name] = StoredTensor(dtype, shape, tuple(shards))
    contents.notes.append(
        "These shards record no whole shapes, so a missing last rank is not seen."
    )
    return contents
