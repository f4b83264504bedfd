"""Reads the layer files of a Paddle pipeline, by the index that our trainer puts beside them."""

from dataclasses import replace
from pathlib import Path

from sameloss.common.checkpoint.formats.contents import (
    Contents,
    StoredShard,
    StoredTensor,
    beside,
    load_json,
)
from sameloss.common.checkpoint.formats.paddle_files import read_arrays
from sameloss.common.checkpoint.formats.views import reading
from sameloss.common.state.regions import Region


def recognises(path: Path) -> bool:
    """Recognise nothing, since only a manifest shows that every rank's index is present."""
    return False


def read(path: Path) -> Contents:
    """List the contents by each rank's own index, since auto-numbered names repeat by stage."""
    contents = Contents()
    shards: dict[str, list[StoredShard]] = {}
    for own in sorted(path.glob("rank-*.index.json")):
        with reading(own):
            index = load_json(own)
            files = [beside(own, name) for name in index["files"]]
            contents.files |= dict.fromkeys([own, *files], "fleet")
            for name, view in (i for file in files for i in read_arrays(file, True).items()):
                entry = index["tensors"][name]
                whole, offset, box = (tuple(entry[part]) for part in ("whole", "offset", "box"))
                region = Region(whole, offset, box)
                # A token table's padding rows come last.
                shard = StoredShard(region, replace(view, shape=(region.size,), strides=None))
                shards.setdefault(entry["key"], []).append(shard)
                contents.tensors[entry["key"]] = StoredTensor(view.dtype, whole, ())
    for key, own_shards in shards.items():
        contents.tensors[key] = replace(contents.tensors[key], shards=tuple(own_shards))
    return contents
