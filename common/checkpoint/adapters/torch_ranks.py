"""Joins one `torch.save` file for each rank, with DTensors or ShardedTensors, as verl writes."""

import re
from collections import Counter
from functools import partial

from sameloss.common.checkpoint.adapters import series
from sameloss.common.checkpoint.adapters.rank_files import LAYER, MODEL, OPTIMIZER, RankFiles
from sameloss.common.checkpoint.adapters.series import Series
from sameloss.common.checkpoint.adapters.torch_entries import Entries
from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.checkpoint.mapping.storage import Split, Storage

ROLES = {
    MODEL: re.compile(r"((pytorch_)?model|weights)(_state(_dict)?)?", re.I),
    OPTIMIZER: re.compile(r"opt(im(izer)?)?(_state(_dict)?)?", re.I),
}
DEEPSPEEDS = re.compile(r"mp_rank_\d+_(model|optim)_states\.pt$")  # which have their own adapter


def join(files: RankFiles) -> None:
    parts = {path: part for path, part in files.parts.items() if not DEEPSPEEDS.search(path.name)}
    found = list(series.find(parts, files.root, partial(_is_split, files.storage)))
    chosen = [each for each in found if _is_joined(each, files.storage)]
    sharded = {each.folder for each in chosen if each.has_pieces}
    for each in found:
        if each.says_rank and each.world and each.folder in sharded:
            each.require(0)  # such as verl's files of further state
    in_folder = Counter(each.folder for each in chosen)
    taken = set(files.parts)
    for each in chosen + _under_other_names(files, found, chosen):
        is_only = each.has_pieces and in_folder[each.folder] == 1
        name = _role(each) or (MODEL if is_only else each.stem or MODEL)
        if each.folder / name in taken:  # as by a save on another number of ranks
            name = next(iter(each.parts)).relative_to(each.folder).as_posix().replace("/", "_")
            name += ".joined"
        taken.add(each.folder / name)
        Entries(files, each, name).join()


def _role(each: Series) -> str | None:
    return next((role for role, stems in ROLES.items() if stems.fullmatch(each.stem)), None)


def _is_split(storage: Storage, part: Contents) -> bool:
    """Whether it has parts of tensors, by its own word or by the mapping's."""
    if part.pieces or not storage.split:
        return bool(part.pieces)
    return any(
        isinstance(storage.split_of(name.removeprefix(container)), Split)
        for name, tensor in part.tensors.items()
        for container in ("", *(name[: dot.end()] for dot in re.finditer(r"\.", name)))
        if (container in part.containers or not container) and _is_weight(name, tensor.dtype)
    )


def _is_weight(name: str, dtype: str) -> bool:
    return "int" not in dtype or bool(LAYER.search(name))


def _is_joined(each: Series, storage: Storage) -> bool:
    parts = each.parts.values()
    if each.says_rank:
        is_split = any(_is_split(storage, part) for part in parts)
        return is_split or bool(_role(each) and len(parts) > 1)
    # A bare number may be a step's, and then each file is from the same rank.
    return len({next(iter(part.pieces.values())).place for part in parts if part.pieces}) > 1


def _under_other_names(files: RankFiles, found: list[Series], chosen: list[Series]) -> list[Series]:
    """Where no file is named as the model, plain files of any name may hold it."""
    taken = {path for each in chosen for path in each.parts}
    served = {each.folder for each in chosen if _role(each) != OPTIMIZER}
    served |= {p.parent for p in files.parts if ROLES[MODEL].fullmatch(p.name.partition(".")[0])}
    layered = {path for path, part in files.parts.items() if any(map(LAYER.search, part.tensors))}
    return [
        each
        for each in found
        if each.says_rank and len(each.parts) > 1 and each.folder not in served
        if taken.isdisjoint(each.parts) and not (layered and layered.isdisjoint(each.parts))
        if any(_is_weight(n, t.dtype) for p in each.parts.values() for n, t in p.tensors.items())
    ]
