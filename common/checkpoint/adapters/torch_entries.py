"""Joins the entries of one series of Torch's rank files: pieces, replicas and each rank's own.

A plain tensor beside a DTensor is a replica. Elsewhere it may be a rank's own state, or a part
that was cut by hand. So the other dictionaries are joined only if every rank has the same one, or
if the mapping says how each tensor is split.
"""

import re
from collections import defaultdict
from collections.abc import Container
from pathlib import Path
from typing import TypeVar

from sameloss.common.checkpoint.adapters.rank_files import LAYER, OPTIMIZER, UNRECORDED, RankFiles
from sameloss.common.checkpoint.adapters.replicas import STATISTICS, Replicas, are_equal
from sameloss.common.checkpoint.adapters.series import Series
from sameloss.common.checkpoint.adapters.torch_plain import Layout
from sameloss.common.checkpoint.formats.contents import Contents, Piece, StoredShard, StoredTensor
from sameloss.common.checkpoint.formats.torch_file import SHARDS
from sameloss.common.checkpoint.mapping.storage import OWN, TABLE, WHOLE, Split
from sameloss.common.errors import CheckpointError
from sameloss.common.state.regions import Region, covers
from sameloss.common.wording import abridged

# What a file lists about a piece, after the tensor's name.
ABOUT = re.compile(r"\.(part_of|placements(\.\d+(\.\w+)?)?|at\[[\d, ]*\])$")
GROUPS = re.compile(r"(.*\.|)param_groups\.")
GENERATOR = re.compile(r"(?<![a-z])(rng|seed|(random|generator)_\w*states?)(?![a-z])", re.I)
MODEL_KEY = re.compile(r"(.*\.)?(model|module|(model_)?state_dict)\.")
ADVICE = f'. For what each rank keeps for itself, write "{OWN}" in a mapping\'s {TABLE}.split'

T = TypeVar("T")
Copies = list[tuple[Path, T]]


class _SeveralMeshesError(Exception):
    """One name stands for different tensors on different meshes."""


class Entries:
    def __init__(self, files: RankFiles, series: Series, name: str) -> None:
        self.files, self.series, self.name, self.replicas = files, series, name, Replicas()
        self.buffers, parts = Replicas(ADVICE), series.parts
        self.pieces = _by_name({path: part.pieces for path, part in parts.items()})
        self.tensors = _by_name({path: part.tensors for path, part in parts.items()})
        self.values = _by_name({path: part.values for path, part in parts.items()})
        self.containers = {each for part in parts.values() for each in part.containers}
        self.optimizers = {f"{m[1]}state." for name in self.values if (m := GROUPS.match(name))}
        self.joined = Contents(containers=self.containers)
        self.left: dict[tuple[str, str], list[str]] = defaultdict(list)  # by section and reason

    def join(self) -> None:
        if self.pieces:
            self.series.require(max(map(self._ranks_needed, self.pieces.values())))
        try:
            for name, copies in self.pieces.items():
                self._join_pieces(name, copies)
        except _SeveralMeshesError as error:
            self.files.leave(
                f"{self.series} is not joined: its ranks have different tensors under the name "
                f"{error}, as the stages of a pipeline do.",
                is_optimizer=self.name == OPTIMIZER,
            )
            return
        self._join_plain()
        for (section, reason), names in self.left.items():
            self.files.leave(
                f"In {self.series}, {abridged(names)} cannot be joined: {reason}.",
                is_optimizer=section in self.optimizers,
            )
        if self.joined.tensors or (self.joined.values and not self.left):
            self._move()
        self.replicas.report(self.files)
        self.buffers.report(self.files)

    def _ranks_needed(self, copies: Copies[Piece]) -> int:
        """Each mesh must be complete, unless one rank may have saved a replica for all."""
        first = copies[0][1]
        if any(each.obstacle for _, each in copies):
            return 0
        if other := next((path for path, each in copies if each.ranks != first.ranks), None):
            raise CheckpointError(f"{other} and {copies[0][0]} are from different layouts")
        is_whole = all(Region.all_of(each.whole) in each.boxes for _, each in copies)
        lacking = 0 if is_whole else -len(copies) % first.ranks
        return max(len(self.series.parts) + lacking, first.with_stages)

    def _join_pieces(self, name: str, copies: Copies[Piece]) -> None:
        file, first = copies[0]
        if obstacle := next((each.obstacle for _, each in copies if each.obstacle), None):
            self.left[self._section(name), obstacle].append(name)
            return
        boxes: dict[Region, Copies[StoredTensor]] = defaultdict(list)
        has_one_mesh = len(copies) <= first.ranks
        for path, piece in copies:
            if (piece.dtype, piece.whole) != (first.dtype, first.whole):
                if not has_one_mesh:
                    raise _SeveralMeshesError(name)
                raise CheckpointError(f"{name} has another shape or type in {path} than in {file}")
            for region, values in piece.boxes.items():
                boxes[region].append((path, values))
        shards = []
        for region, same in boxes.items():
            if not (has_one_mesh or _all_equal(same)):
                raise _SeveralMeshesError(name)
            values = self.replicas.one_of(name, same) if has_one_mesh else same[0][1]
            shards.append(StoredShard(region, values.shards[0].array))
        tensor = StoredTensor(first.dtype, first.whole, tuple(shards))
        if tensor.size and not covers(boxes):
            self._name_the_lack(name, copies)
        self.joined.tensors[name] = tensor

    def _name_the_lack(self, name: str, copies: Copies[Piece]) -> None:
        seen: dict[tuple[int, ...], Path] = {}
        for path, piece in copies:
            if (other := seen.setdefault(piece.place, path)) != path:
                raise CheckpointError(f"{other} and {path} have the same rank's part of {name}")
        raise CheckpointError(f"{self.series} lacks a shard of {name}")

    def _section(self, name: str) -> str:
        """How the names start in the optimizer that has this entry, or else in its dictionary."""
        starts = ["", *(name[: each.end()] for each in re.finditer(r"\.", name))]
        for each in starts:
            is_inside = name.startswith(("state.", "param_groups."), len(each))
            if is_inside and f"{each}state." in self.optimizers:
                return f"{each}state."
        return next((each for each in reversed(starts) if each in self.containers), "")

    def _join_plain(self) -> None:
        sharded = set(map(self._section, self.pieces))
        sections: dict[str, list[str]] = defaultdict(list)
        for name in self.tensors:
            if ABOUT.sub("", name) not in self.pieces:
                sections[self._section(name)].append(name)
        models = sharded | {
            each
            for each, names in sections.items()
            if each not in self.optimizers
            and (MODEL_KEY.fullmatch(each) or any(map(LAYER.search, names)))
        }
        own = set()
        for section, names in sections.items():
            names = [name for name in names if not self._is_own(section, name, bool(models))]
            # Beside a model, a rank may keep dictionaries of its own, such as its loader's state.
            is_needed = section in self.optimizers or section in models or not models
            if section in sharded or self._are_known(section, names, is_needed):
                self._take(section, names)
            if not self.joined.tensors.keys() >= set(names):
                own.add(section)
        for name, copies in self.values.items():
            section = self._section(name)
            if ABOUT.sub("", name) in self.pieces or section in own & self.optimizers:
                continue
            is_everywhere = len(copies) == len(self.series.parts)
            is_setting = section in self.optimizers and not name.endswith(".params")
            if is_setting or (is_everywhere and len({repr(each) for _, each in copies}) == 1):
                self.joined.values[name] = self.replicas.value_of(name, copies)

    def _is_own(self, section: str, name: str, is_beside_model: bool) -> bool:
        """Whether it is a rank's own state, such as a generator's or its place in the data."""
        copies, key = self.tensors[name], name.removeprefix(section)
        if (said := self.files.storage.split_of(key)) == OWN:
            return True
        is_loose = is_beside_model and not (said or "." in key or LAYER.search(key))
        may_be = (is_loose or GENERATOR.search(name)) and "int" in copies[0][1].dtype
        return bool(may_be) and not _all_equal(copies)

    def _split(self, section: str, name: str) -> Split | str | None:
        own, first = name.removeprefix(section), self.tensors[name][0][1]
        if not first.shape or (GENERATOR.search(name) and "int" in first.dtype):
            return WHOLE
        return self.files.storage.split_of(
            own.rpartition(".")[0] if section in self.optimizers else own
        )

    def _are_known(self, section: str, names: list[str], is_needed: bool) -> bool:
        """Whether it is known how all of a dictionary's plain tensors are spread over the ranks."""
        ways = {name: self._split(section, name) for name in names}
        shaped = [name for name in names if self.tensors[name][0][1].shape]
        unknown = [name for name in names if ways[name] is None]
        is_everywhere = all(len(self.tensors[name]) == len(self.series.parts) for name in names)
        if is_everywhere or (is_needed and section not in self.optimizers):
            is_cut = any(isinstance(each, Split) for each in ways.values())
            is_mapped = not unknown and bool(self.files.storage.split and shaped)
            alike = (STATISTICS.search(n) or _all_equal(self.tensors[n]) for n in names)
            if is_mapped or (not is_cut and all(alike)):
                if len({tuple(path for path, _ in self.tensors[n]) for n in names}) > 1:
                    self._require_all()  # they are the stages of a pipeline
                return True
        if section in self.optimizers:
            reason = "the files do not say which values these are, as with FSDP1's flat parameters"
        else:
            reason = f"the files do not say how it is split. Say so in a mapping's {TABLE}.split"
        if shaped and is_needed and (section in self.optimizers or not self.pieces):
            self.left[section, reason] += unknown or shaped
        return False

    def _require_all(self) -> None:
        """Plain tensors that are spread over the ranks do not say how many of those there were."""
        for at in range(len(self.series.axes)):
            self.series.require_along(at)
        self.series.require(0)
        notes = next(iter(self.series.parts.values())).notes
        note = f"{self.series} has files of {len(self.series.parts)} ranks. {UNRECORDED}"
        if not (self.series.world or self.pieces or note in notes):
            notes.append(note)

    def _take(self, section: str, names: list[str]) -> None:
        ways = {name: self._split(section, name) for name in names}
        splits = {name: way for name, way in ways.items() if isinstance(way, Split)}
        if splits:
            self._require_all()
            cut = {name: self.tensors[name] for name in splits}
            layout = Layout(self.series, self.files.storage.tp, cut)
            if obstacle := layout.obstacle():
                self.left[section, obstacle] += splits
                return
        replicas = self.replicas if section in self.optimizers else self.buffers
        for name in names:
            self.joined.tensors[name] = (
                layout.joined(name, splits[name], self.replicas)
                if name in splits
                else replicas.one_of(name, self.tensors[name])
            )

    def _move(self) -> None:
        """List the joined entries in the files' own order, and take them out of the files."""
        joined = self.joined
        order = (ABOUT.sub("", name) for name in self.tensors)
        joined.tensors = {
            n: joined.tensors[n] for n in (*order, *joined.tensors) if n in joined.tensors
        }
        self.files.whole(self.series.folder, self.name).add(joined)
        pieces = self.pieces.keys() & joined.tensors.keys()

        def without(entries: dict[str, T], moved: Container[str]) -> dict[str, T]:
            return {
                n: each
                for n, each in entries.items()
                if not (n in moved or ABOUT.sub("", n) in pieces)
            }

        for part in self.series.parts.values():
            part.tensors = without(part.tensors, joined.tensors)
            part.values = without(part.values, joined.values)
            if part.pieces.keys() <= pieces:
                part.notes = [each for each in part.notes if each != SHARDS]


def _by_name(entries: dict[Path, dict[str, T]]) -> dict[str, Copies[T]]:
    found: dict[str, Copies[T]] = defaultdict(list)
    for path, own in entries.items():
        for name, each in own.items():
            found[name].append((path, each))
    return dict(found)


def _all_equal(copies: Copies[StoredTensor]) -> bool:
    return all(are_equal(copies[0][1], each) for _, each in copies[1:])
