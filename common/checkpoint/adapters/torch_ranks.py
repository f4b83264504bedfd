"""Joins one `torch.save` file for each rank, with DTensors or ShardedTensors, as verl writes."""

import re
from collections import Counter

from sameloss.common.checkpoint.adapters import series
from sameloss.common.checkpoint.adapters.rank_files import MODEL, OPTIMIZER, RankFiles
from sameloss.common.checkpoint.adapters.series import Series
from sameloss.common.checkpoint.adapters.torch_entries import Entries

ROLES = {
    MODEL: re.compile(r"((pytorch_)?model|weights)(_state(_dict)?)?", re.I),
    OPTIMIZER: re.compile(r"opt(im(izer)?)?(_state(_dict)?)?", re.I),
}


def join(files: RankFiles) -> None:
    found = list(series.find(files.parts, files.root))
    chosen = list(filter(_is_joined, found))
    for each in found:
        if each.says_rank and each.world:  # such as verl's files of further state
            each.require(0)
    in_folder = Counter(each.folder for each in chosen)
    taken = set(files.parts)
    for each in chosen:
        name = _role(each) or (MODEL if in_folder[each.folder] == 1 else each.stem or MODEL)
        if each.folder / name in taken:  # as by a save on another number of ranks
            name = next(iter(each.parts)).relative_to(each.folder).as_posix().replace("/", "_")
            name += ".joined"
        taken.add(each.folder / name)
        Entries(files, each, name).join()


def _role(each: Series) -> str | None:
    return next((role for role, stems in ROLES.items() if stems.fullmatch(each.stem)), None)


def _is_joined(each: Series) -> bool:
    pieces = [part.pieces for part in each.parts.values()]
    if each.says_rank:
        return any(pieces) or bool(_role(each) and (len(pieces) > 1 or each.world))
    # A bare number may be a step's, and then each file is from the same rank.
    return len({next(iter(own.values())).place for own in pieces if own}) > 1
