"""Joins the entries of one series of Torch's rank files: pieces, replicas and each rank's own.

A plain tensor beside a DTensor is a replica. Elsewhere it may be a rank's own state, or a part
that was cut by hand. So the other dictionaries are joined only if every rank has the same one, or
if the mapping says how each tensor is split.
"""

import re
from collections import defaultdict
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from sameloss.common.checkpoint.adapters.rank_files import OPTIMIZER, RankFiles
from sameloss.common.checkpoint.adapters.replicas import Replicas, are_equal
from sameloss.common.checkpoint.adapters.series import Series
from sameloss.common.checkpoint.formats import slicing
from sameloss.common.checkpoint.formats.contents import Contents, Piece, StoredShard, StoredTensor
from sameloss.common.checkpoint.formats.refusals import RefusedError
from sameloss.common.checkpoint.formats.torch_file import SHARDS
from sameloss.common.checkpoint.mapping.storage import TABLE, Split
from sameloss.common.errors import CheckpointError
from sameloss.common.state.regions import Region, covers
from sameloss.common.wording import abridged

# What a file lists about a piece, after the tensor's name.
ABOUT = re.compile(r"\.(part_of|placements(\.\d+(\.\w+)?)?|at\[[\d, ]*\])$")
GROUPS = re.compile(r"(.*\.|)param_groups\.")
GENERATOR = re.compile(r"(?<![a-z])(rng|random|generator|seed)", re.I)

T = TypeVar("T")
Copies = list[tuple[Path, T]]


class _SeveralMeshesError(Exception):
    """One name stands for different tensors on different meshes."""


class Entries:
    def __init__(self, files: RankFiles, series: Series, name: str) -> None:
        self.files, self.series, self.name, self.replicas = files, series, name, Replicas()
        parts = series.parts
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
            if ABOUT.sub("", name) not in self.pieces and not self._is_generator(name):
                sections[self._section(name)].append(name)
        own = {
            each
            for each, names in sections.items()
            if each not in sharded and not self._are_known(each, names)
        }
        for section, names in sections.items():
            for name in names if section not in own else ():
                self.joined.tensors[name] = self._plain(section, name)
        for name, copies in self.values.items():
            section = self._section(name)
            if ABOUT.sub("", name) in self.pieces or section in own & self.optimizers:
                continue
            is_everywhere = len(copies) == len(self.series.parts)
            is_setting = section in self.optimizers and not name.endswith(".params")
            if is_setting or (is_everywhere and len({repr(each) for _, each in copies}) == 1):
                self.joined.values[name] = self.replicas.value_of(name, copies)

    def _is_generator(self, name: str) -> bool:
        return bool(GENERATOR.search(name)) and "int" in self.tensors[name][0][1].dtype

    def _split(self, section: str, name: str) -> Split | str | None:
        own = name.removeprefix(section)
        if not self.tensors[name][0][1].shape:
            return None
        return self.files.storage.split_of(
            own.rpartition(".")[0] if section in self.optimizers else own
        )

    def _are_known(self, section: str, names: list[str]) -> bool:
        """Whether it is known how all of a dictionary's plain tensors are spread over the ranks."""
        copies = [self.tensors[name] for name in names]
        shaped = [name for name in names if self.tensors[name][0][1].shape]
        unknown = [name for name in shaped if self._split(section, name) is None]
        is_everywhere = all(len(each) == len(self.series.parts) for each in copies)
        is_mapped = bool(shaped) and not unknown
        if is_everywhere and (is_mapped or (shaped == unknown and all(map(_all_equal, copies)))):
            self.series.require(0)
            return True
        if section in self.optimizers:
            reason = "the files do not say which values these are, as with FSDP1's flat parameters"
        else:
            reason = f"the files do not say how it is split. Say so in a mapping's {TABLE}.split"
        # Beside a sharded model, a rank may keep tensors of its own, such as its losses.
        if shaped and (section in self.optimizers or not self.pieces):
            self.left[section, reason] += unknown or shaped
        return False

    def _plain(self, section: str, name: str) -> StoredTensor:
        copies, split = self.tensors[name], self._split(section, name)
        if not isinstance(split, Split):
            return self.replicas.one_of(name, copies)
        parts = [each for _, each in copies]
        if len(self.series.texts) > 2:
            raise RefusedError(f"{name} is not joined: {self.series} has several kinds of ranks")
        with suppress(ValueError, IndexError):
            whole = slicing.interleaved(parts, *split)
            if whole.size == sum(each.size for each in parts):
                return whole
        raise RefusedError(f"{name} in {self.series} is not split as the mapping says")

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
