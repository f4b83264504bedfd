"""Gives the tensors of Megatron's distributed checkpoint the names that they have on one rank.

Its format `torch_dist` is a DCP, so the shards are joined already. But the layers are stacked in
one tensor, and the optimizer's settings and step count are in another file.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sameloss.common.checkpoint.adapters.entries import drop
from sameloss.common.checkpoint.adapters.rank_files import MODEL, OPTIMIZER, RankFiles
from sameloss.common.checkpoint.formats import dcp, slicing
from sameloss.common.checkpoint.formats.contents import Contents, StoredShard, StoredTensor, Value
from sameloss.common.checkpoint.formats.views import Extent, View
from sameloss.common.errors import CheckpointError
from sameloss.common.wording import abridged

COMMON, CONFIG = "common.pt", "metadata.json"
REST = "sharded"  # the part for what is neither the model nor its optimizer's state
STACKED = re.compile(r"(?<![^.])layers\.(?!\d+\.)")
# An object's key has its place among those of other ranks and layers. It is saved in a list.
OBJECT = re.compile(r"([^/]+)/shard_([\d.]+)_\d+(?:\.[1-9]\d*)*(\.0(\..+)?)?")
OF_OPTIMIZER = re.compile(r"(?:chained_\d+\.)?optimizer\.(?:state\.(\w+)\.(.+)|.+)")
MASTERS = ("fp32_param", "param")
SETTING = re.compile(r"(.*?)(?<![^.])param_groups\.(\d+)\.(.+)")
# A fused tensor may be saved as its sections, each under the name with one of these endings.
SECTIONS = (
    (r"linear_fc1\.(?:weight|bias)", ("_w", "_v")),
    (r"in_proj\.weight", (".z", ".x", ".B", ".C", ".dt")),  # Mamba
    (r"conv1d\.(?:weight|bias)", (".x", ".B", ".C")),
    (r"in_proj\.weight", (".query", ".key", ".value", ".z", ".beta", ".alpha")),  # GatedDeltaNet
    (r"conv1d\.(?:weight|bias)", (".query", ".key", ".value")),
)
SECTION = re.compile(r"(.*(?:linear_fc1|in_proj|conv1d)\.(?:weight|bias))(_[wv]|\.\w+)")
ALIGNMENT = 64  # in a flat bucket, each parameter starts at a multiple of this
RESHARDABLE = 'Save with "distrib_optim_sharding_type": "fully_reshardable" to get it'


def join(files: RankFiles) -> None:
    for folder, part in list(files.parts.items()):
        if part.files.get(folder / dcp.METADATA) == "dcp" and _is_megatrons(folder, files):
            for name in (COMMON, CONFIG):
                if not (folder / name).exists():
                    raise CheckpointError(f"{folder / name} is missing: the save is unfinished")
            if folder / COMMON not in files.parts:  # its damage made it look like another format
                raise CheckpointError(f"{folder / COMMON} is damaged: it is no file of torch.save")
            files.writer = "Megatron"
            _rename(folder, files)


def _is_megatrons(folder: Path, files: RankFiles) -> bool:
    config = files.parts.get(folder / CONFIG, Contents())
    if config.values.get("sharded_backend") == "torch_dist":
        return True
    part = files.parts[folder]
    names = (*part.values, *part.tensors)
    return folder / COMMON in files.parts and any("_extra_state/shard_" in n for n in names)


def _rename(folder: Path, files: RankFiles) -> None:
    saved, rest, model = files.parts.pop(folder), Contents(), files.whole(folder, MODEL)
    model.add(Contents(files=saved.files, records=saved.records, notes=saved.notes))
    weights = {}
    for key, tensor in saved.tensors.items():
        if name := _extra_state(key):
            model.tensors[model.free_name(name)] = tensor
        elif OBJECT.fullmatch(key) or OF_OPTIMIZER.fullmatch(key):
            rest.tensors[key] = tensor
        else:
            weights[key] = tensor
    whole = _on_one_rank(weights)
    model.tensors = whole | model.tensors
    if left := [name for name in whole if SECTION.fullmatch(name)]:
        files.leave(f"In {folder}, {abridged(left)} cannot be joined: the sections are not known.")
    for key, value in saved.values.items():
        if name := _extra_state(key):
            model.values[model.free_name(name)] = _unlisted(key, value)
        else:
            rest.values[key] = value
    if reason := _obstacle(rest, weights):
        files.leave(
            f"The optimizer's state in {folder} is not joined: {reason}. {RESHARDABLE}.",
            is_optimizer=True,
        )
        rest.unset.update(_possible_padding(rest))
    else:
        common = files.parts[folder / COMMON]
        files.whole(folder, OPTIMIZER).add(_optimizer(rest, common, model))
    files.whole(folder, REST).add(rest)


def _on_one_rank(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Take the layers apart, and put the sections of each fused tensor together."""
    found: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for key, tensor in _unstacked(tensors):
        name, ending = match.groups() if (match := SECTION.fullmatch(key)) else (key, "")
        found[name][ending] = tensor
    whole = {}
    for name, own in found.items():
        orders = (o for end, o in SECTIONS if own.keys() == set(o) and re.search(f"{end}$", name))
        if order := next(orders, None):
            whole[name] = slicing.concatenated([own[ending] for ending in order])
        else:
            whole |= {name + ending: each for ending, each in own.items()}
    return whole


def _unstacked(tensors: dict[str, StoredTensor]) -> Iterator[tuple[str, StoredTensor]]:
    for key, tensor in tensors.items():
        if (stack := STACKED.search(key)) and (layers := _layers(tensor)):
            for number, layer in enumerate(layers):
                yield f"{key[: stack.end()]}{number}.{key[stack.end() :]}", layer
        else:
            yield key, tensor


def _layers(tensor: StoredTensor) -> list[StoredTensor]:
    """A stack has no shard with more than one layer. Any other tensor has no layers."""
    if not tensor.size or any(each.region.box[:1] != (1,) for each in tensor.shards):
        return []
    own: list[list[StoredShard]] = [[] for _ in range(tensor.shape[0])]
    for shard in tensor.shards:
        own[shard.region.offset[0]].append(shard)
    return [slicing.indexed(replace(tensor, shards=tuple(each)), n) for n, each in enumerate(own)]


def _extra_state(key: str) -> str | None:
    """The name of a layer's `_extra_state`. That of a stacked expert ends in its number."""
    if not ((match := OBJECT.fullmatch(key)) and match[1].endswith("_extra_state")):
        return None
    name, place = match[1], match[2].split(".")
    if stack := STACKED.search(name):
        name = f"{name[: stack.end()]}{place.pop(0)}.{name[stack.end() :]}"
    if ".experts.experts." in name and place:
        name += f".{place[0]}"
    return name + (match[4] or "")


def _unlisted(key: str, value: Value) -> Value:
    """A plain value is still in its object's list, if its key does not go into that."""
    is_whole = (match := OBJECT.fullmatch(key)) and not match[3]
    return value[0] if is_whole and isinstance(value, list) and value else value


def _obstacle(rest: Contents, weights: dict[str, StoredTensor]) -> str | None:
    for key, tensor in rest.tensors.items():
        if match := OF_OPTIMIZER.fullmatch(key):
            if not match[1]:
                return "it is in flat buckets, and the files do not say which weights those hold"
            if match[2] not in weights or weights[match[2]].shape != tensor.shape:
                return f"{key} is not in the shape of its weight"
    return None


def _possible_padding(rest: Contents) -> Iterator[Extent]:
    """Megatron saves the gaps between a bucket's parameters as shards that it never fills."""
    for key, tensor in rest.tensors.items():
        for shard in tensor.shards if ".bucket_idx_" in key else ():
            is_gap = shard.region.size < ALIGNMENT and sum(shard.region.offset) % ALIGNMENT
            if is_gap and isinstance(shard.array, View):
                yield shard.array.extent


def _optimizer(rest: Contents, common: Contents, model: Contents) -> Contents:
    slots: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for key in list(rest.tensors):
        if match := OF_OPTIMIZER.fullmatch(key):
            slots[match[1]][match[2]] = rest.tensors.pop(key)
    joined, step = Contents(), _step(common)
    for slot, tensors in slots.items():
        for name, tensor in _on_one_rank(tensors).items():
            if slot not in MASTERS or "int" in tensor.dtype:  # those are a bf16 weight's low bits
                joined.tensors[f"state.{name}.{slot}"] = tensor
            elif tensor.dtype != model.tensors[name].dtype:
                joined.tensors[f"state.{name}.master"] = tensor
            if step is not None:
                joined.values[f"state.{name}.step"] = step
    groups: dict[tuple[str, str], int] = {}  # a chain of optimizers has several lists of them
    for key, value in common.values.items() if slots else ():
        if setting := SETTING.fullmatch(key):
            number = groups.setdefault((setting[1], setting[2]), len(groups))
            joined.values[f"param_groups.{number}.{setting[3]}"] = value
    drop(common, *{f"{start}param_groups." for start, _ in groups})
    return joined


def _step(common: Contents) -> Value:
    """Megatron keeps one count for all parameters: in the state, or else in each group."""
    for pattern in (r"(.*\.)?state\.common_step", r"(.*\.)?param_groups\.\d+\.step"):
        counts = [value for key, value in common.values.items() if re.fullmatch(pattern, key)]
        tensors = (each for key, each in common.tensors.items() if re.fullmatch(pattern, key))
        counts += [each.read().item() for each in tensors]
        if counts:
            return counts[0] if len(set(counts)) == 1 else None
    return None
