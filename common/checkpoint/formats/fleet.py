"""Reads the layer files of a Paddle pipeline, by the index that our trainer puts beside them."""

import json
from functools import partial
from pathlib import Path

from sameloss.common.checkpoint.formats.contents import Contents, StoredShard, StoredTensor
from sameloss.common.checkpoint.formats.paddle_files import read_arrays
from sameloss.common.checkpoint.formats.paddle_state import canonical as canonical
from sameloss.common.checkpoint.formats.unpickling import reading
from sameloss.common.recording.shards import Region


def recognises(folder: Path) -> bool:
    """Never guess this format: only a manifest shows that every rank's index is present."""
    return False


def read(folder: Path) -> Contents:
    """Auto-numbered names repeat from stage to stage, so each rank's index lists its own files."""
    shards: dict[str, list[StoredShard]] = {}
    for path in folder.glob("rank-*.index.json"):
        with reading(path):
            index = json.loads(path.read_bytes())
            for name in index["files"]:
                for own_name, load in read_arrays(
                    folder / Path(name).name, by_own_name=True
                ).items():
                    entry = index["tensors"][own_name]
                    whole, offset, box = (tuple(entry[part]) for part in ("whole", "offset", "box"))
                    region = Region(whole, offset, box)
                    trimmed = partial(
                        lambda load, size: load().reshape(-1)[:size], load, region.size
                    )
                    shards.setdefault(entry["key"], []).append(StoredShard(region, trimmed))
    tensors = {
        key: StoredTensor("float32", each[0].region.whole, tuple(each))
        for key, each in shards.items()
    }
    return Contents(tensors)
