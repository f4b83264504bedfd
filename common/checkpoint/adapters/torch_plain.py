"""Joins tensors that were cut by hand. The mapping gives the axis, and the names give the ranks."""

from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from sameloss.common.checkpoint.adapters.replicas import Replicas, is_varied, sample
from sameloss.common.checkpoint.adapters.series import Series
from sameloss.common.checkpoint.formats import slicing
from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.checkpoint.formats.refusals import RefusedError
from sameloss.common.checkpoint.mapping.storage import TABLE, Split
from sameloss.common.errors import CheckpointError

Copies = list[tuple[Path, StoredTensor]]


class Layout:
    """Which TP rank each file is of. If the names only number the ranks, those are neighbours."""

    def __init__(self, series: Series, tp: int | None, tensors: dict[str, Copies]) -> None:
        self.series, self.tp, self.axes = series, tp, series.axes
        if tp and "tp" in self.axes:
            series.require_along(self.axes.index("tp"), tp)
        self.tensors = tensors
        self.ranks = {name: self._ranks(copies) for name, copies in tensors.items()}
        self.count = 1 + max(map(max, self.ranks.values()))
        self.degree = tp or self.count

    def _ranks(self, copies: Copies) -> list[int]:
        numbers = [self.series.numbers[path] for path, _ in copies]
        if "tp" in self.axes:
            first = self.series.first(at := self.axes.index("tp"))
            return [int(each[at]) - first for each in numbers]
        seen: Counter[tuple[str, ...]] = Counter()
        found = []
        for each in numbers:
            group = tuple(n for n, axis in zip(each, self.axes, strict=True) if axis != "rank")
            found.append(seen[group])
            seen[group] += 1
        return found

    def obstacle(self) -> str | None:
        """Why the pieces cannot be placed, and what would help."""
        numbers = self.series.numbers.values()
        numbered = [at for at, axis in enumerate(self.axes) if axis == "rank"]
        if "tp" in self.axes:
            if self.count > self.degree:
                return f"the names show {self.count} TP ranks, but {TABLE}.tp is {self.tp}"
        elif not numbered:
            return f"the names show no TP, but {TABLE}.tp is {self.tp}" if self.degree > 1 else None
        elif any(len({int(each[at]) for at in numbered}) > 1 for each in numbers):
            return "the names have several kinds of ranks"
        elif not self.tp and self._do_repeat():
            return (
                "several ranks have the same piece. Say how many ranks form a TP group, as "
                f"`tp = 2` under [{TABLE}] in the mapping"
            )
        if self.count == 1 and not self.tp:
            return (
                "the mapping splits it, but only one TP rank is there. If no file is lost, put "
                f"`tp = 1` under [{TABLE}]"
            )
        return None

    def _do_repeat(self) -> bool:
        """Equal zeros do not show a replica, unless there is nothing else."""
        repeated = []
        for copies in self.tensors.values():
            samples = [(sample(each), each) for _, each in copies]
            counts = Counter(start for start, _ in samples)
            repeated.append([each for start, each in samples if counts[start] > 1])
        return all(repeated) or any(is_varied(each) for own in repeated for each in own)

    def joined(self, name: str, split: Split, replicas: Replicas) -> StoredTensor:
        by_rank: dict[int, Copies] = defaultdict(list)
        for rank, copy in zip(self.ranks[name], self.tensors[name], strict=True):
            by_rank[rank % self.degree].append(copy)
        if len(by_rank) < self.degree or len(set(map(len, by_rank.values()))) > 1:
            raise CheckpointError(
                f"{self.series} lacks a rank's part of {name}, if the TP degree is {self.degree}"
            )
        parts = [replicas.one_of(name, by_rank[rank]) for rank in sorted(by_rank)]
        with suppress(ValueError, IndexError):
            whole = slicing.interleaved(parts, *split)
            if whole.size == sum(each.size for each in parts):
                return whole
        raise RefusedError(f"{name} in {self.series} is not split as the mapping says")
