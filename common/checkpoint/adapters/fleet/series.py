"""Finds the files that differ only in their ranks, and checks that none of them is missing."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sameloss.common.checkpoint.adapters.fleet.records import Records
from sameloss.common.checkpoint.adapters.rank_files import LAYER, UNRECORDED, RankFiles
from sameloss.common.checkpoint.formats import indexed
from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.errors import CheckpointError

AXES = {
    "tp": "tp|mp|tensor",
    "pp": "pp",
    "shard": "sharding|shard",
    "dp": "dp",
    "expert": "moe_sharding|moe",
    "chunk": "virtual_pp_stage",
}
_NUMBER = re.compile(
    rf"(?<![a-z])(?:(?:{'|'.join(f'(?P<{axis}>{words})' for axis, words in AXES.items())})"
    r"(?:[-_]?rank)?|(?P<rank>(?<!lora.)rank)|^(?P<layer>layer)(?=_\d+-.*tensor_))"
    r"[-_]?(?P<number>\d{1,6})(?!\d|-of-)",
    re.I,
)
SUFFIXES = (".pdparams", ".pdopt", ".pdmodel")
# What paddleformers' `save_pretrained` writes with `save_to_hf`, which is its default.
_EXPORTED = re.compile(r"model\.((tp|pp|shard|moe|moe_sharding)\d\d_?)+\.safetensors")
_STATE = re.compile(
    r"(^|\.)master_weights\."
    r"|_(moment[12]?|moment2_max|velocity|beta[12]_pow(_acc)?|inf_norm|mean_square|mean_grad"
    r"|momentum|avg_squared_(grad|update)|momentum_decay_pow|mu_product|rho)_\d+$"
)
_PARAMETER = re.compile(r"\.[wb]_\d+$")
WORDS = {"tp": "TP", "pp": "pipeline", "shard": "sharding", "dp": "data-parallel", "rank": ""}

Numbers = tuple[int, ...]


@dataclass
class Series:
    """One file for each rank, by its numbers along the axes."""

    folder: Path
    name: str  # their path in the folder, without the ranks
    axes: tuple[str, ...]
    files: dict[Numbers, Path] = field(default_factory=dict)
    has_weights: bool = False
    has_state: bool = False
    has_layers: bool = False  # whether its weights are surely a model's

    @property
    def stem(self) -> str:
        """The name without the ranks and the extension, such as `model_state`."""
        return self.name.rpartition("/")[2].rpartition(".")[0].strip("._-")

    def count(self, axis: str) -> int:
        if axis not in self.axes:
            return 1
        return 1 + max(each[self.axes.index(axis)] for each in self.files)

    @property
    def has_first(self) -> bool:
        """Whether any of its ranks' numbers is 0, if it has such numbers."""
        ranks = [at for at, axis in enumerate(self.axes) if axis in WORDS]
        return not ranks or any(not each[at] for each in self.files for at in ranks)

    @property
    def is_scattered(self) -> bool:
        """Whether the numbers may mean something else, such as a degree or the rank of a LoRA."""
        places = math.prod(self.count(axis) for axis in self.axes if axis in WORDS)
        return any(min(self.files)) and "layer" not in self.axes and 2 * len(self.files) < places


def is_state(key: str) -> bool:
    """Whether a tensor is an optimizer's. Paddle names those after their parameter and slot."""
    return bool(_STATE.search(key))


def is_fleets(file: Path, part: Contents) -> bool:
    is_paddles = file.suffix in SUFFIXES and "pickle" in part.files.values()
    return is_paddles or bool(_EXPORTED.fullmatch(file.name))


def by_folder(files: RankFiles) -> dict[Path, list[Series]]:
    """List the series that hold tensors. A file with no rank in its name is a series of one."""
    found: dict[tuple[Path, str, tuple[str, ...]], Series] = {}
    for path, part in files.parts.items():
        if not is_fleets(file := indexed.single_file(path), part):
            continue
        # A folder such as `tp2_pp2` may be named after its degrees. Then its files name the ranks.
        agrees = _place(file.name).items() <= _place(path.parent.name).items()
        is_inside = path.parent != files.root and _is_ranks(path.parent) and agrees
        folder = path.parent.parent if is_inside else path.parent
        name = file.relative_to(folder).as_posix()
        place = _place(name)
        new = Series(folder, _NUMBER.sub("", name), tuple(place))
        series = found.setdefault((folder, new.name, new.axes), new)
        series.files[tuple(place.values())] = path
        series.has_state |= any(map(is_state, part.tensors))
        # In bf16, paddleformers saves no weight that has a master, and so may leave these empty.
        is_named, keys = "model" in file.name, [k for k in part.tensors if not is_state(k)]
        if file.suffix != ".pdopt" and (keys or (is_named and not part.tensors)):
            own_names = (part.paddle_names.get(key, "") for key in keys)
            series.has_layers |= (
                is_named or any(map(LAYER.search, keys)) or any(map(_PARAMETER.search, own_names))
            )
            has_floats = any("int" not in part.tensors[key].dtype for key in keys)
            series.has_weights |= series.has_layers or has_floats
    # Beside a model, other files with arrays hold the state of a generator or a loader.
    with_model = {each.folder for each in found.values() if each.has_layers}
    folders: dict[Path, list[Series]] = defaultdict(list)
    for series in found.values():
        series.has_weights &= series.has_layers or series.folder not in with_model
        if series.has_weights or series.has_state:
            folders[series.folder].append(series)
    return folders


def strays(together: list[Series], records: Records) -> list[Series]:
    """Those whose numbers do not start at 0, and are not among the ranks that others show."""
    counts = {axis: degree for axis, (degree, _) in records.degrees.items()}
    for series in (each for each in together if each.has_first):
        counts |= {axis: max(series.count(axis), counts.get(axis, 0)) for axis in series.axes}
    return [
        each
        for each in together
        if not each.has_first and any(each.count(a) > counts.get(a, 0) for a in each.axes)
    ]


def siblings_axes(path: Path) -> set[str]:
    """If this is one rank's file or folder, find the axes along which it has neighbours."""
    found: set[str] = set()
    for each in (path.absolute(), path.absolute().parent)[: 1 + path.is_file()]:
        if each.is_dir() and not _is_ranks(each):
            continue
        name, own = _NUMBER.sub("", each.name), _place(each.name)
        with suppress(PermissionError):
            names = [other.name for other in each.parent.iterdir()] if own else []
            places = [_place(other) for other in names if _NUMBER.sub("", other) == name]
            # Ranks count from 0, and degrees do not.
            found |= {axis for axis in own if {0} < {p[axis] for p in places if axis in p}}
    return found


def _place(name: str) -> dict[str, int]:
    return {_axis(each): int(each["number"]) for each in _NUMBER.finditer(name)}


def _is_ranks(folder: Path) -> bool:
    """Whether its name consists of a rank's numbers, as `mp_00_sharding_00_pp_01` does."""
    rest, count = _NUMBER.subn("", folder.name)
    return bool(count) and not rest.strip("._-")


def _axis(match: re.Match[str]) -> str:
    return next(axis for axis, word in match.groupdict().items() if word)


def require_complete(together: list[Series], records: Records) -> list[str]:
    """Raise for a missing rank. Return a note if nothing records how many ranks there were."""
    axes = [axis for axis in WORDS if any(axis in each.axes for each in together)]
    counts = {axis: max(each.count(axis) for each in together) for axis in axes}
    for axis, (degree, source) in records.degrees.items():
        if counts.get(axis, 0) > degree:
            raise CheckpointError(
                f"{together[0].folder} has files of {counts[axis]} {WORDS[axis]} ranks, but "
                f"{source} records {degree}: some are left from another save"
            )
        if axis in counts:
            counts[axis] = degree
    for series in together:
        _require_each(series, counts, records)
    unrecorded = [
        " ".join(filter(None, [str(count), WORDS[axis], "rank" if count == 1 else "ranks"]))
        for axis, count in counts.items()
        if axis not in records.degrees
    ]
    if not unrecorded:
        return []
    return [f"{together[0].folder} has files of {', '.join(unrecorded)}. {UNRECORDED}"]


def _require_each(series: Series, counts: dict[str, int], records: Records) -> None:
    # A rank's own number, or a layer's, decides the others: not every combination exists.
    varied = ["rank"] if "rank" in series.axes else [a for a in series.axes if a in counts]
    fixed = [a for a in series.axes if a in ("layer", "chunk")]
    for axis in ("dp",) if series.has_state else ("dp", "shard"):
        if axis in varied and series.count(axis) == 1 and axis not in records.degrees:
            varied.remove(axis)  # it is usual that only the first replica saves
    groups: dict[Numbers, dict[Numbers, Numbers]] = defaultdict(dict)
    for numbers in series.files:
        place = dict(zip(series.axes, numbers, strict=True))
        groups[tuple(map(place.__getitem__, fixed))][tuple(place[a] for a in varied)] = numbers
    for found in groups.values():
        for index in range(math.prod(counts[axis] for axis in varied)):
            wanted = {}
            for axis in varied:
                index, wanted[axis] = divmod(index, counts[axis])
            if tuple(wanted.values()) not in found:
                raise CheckpointError(f"{_like(series, min(found.values()), wanted)} is missing")


def _like(series: Series, numbers: Numbers, changes: dict[str, int]) -> Path:
    """The path of another rank's file, with its numbers as wide as in the one that exists."""

    def renumbered(match: re.Match[str]) -> str:
        digits = match["number"]
        number = changes.get(_axis(match), int(digits))
        return f"{match[0].removesuffix(digits)}{number:0{len(digits)}}"

    name = series.files[numbers].relative_to(series.folder).as_posix()
    return series.folder / _NUMBER.sub(renumbered, name)
