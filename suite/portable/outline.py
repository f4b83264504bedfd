"""The whole model's tensors, put together from what each rank says of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sameloss.common.arrays import Shape
from sameloss.suite.live.protocol import LayerKind


@dataclass(frozen=True)
class WholeTensor:
    """A parameter or a persistent buffer under one name. A tied one is listed under each name."""

    name: str  # neutral, and as the model has it on one rank
    shape: Shape  # neutral
    dtype: str
    transposed: bool = False  # whether its layer stores it as [in, out]
    is_buffer: bool = False
    obstacle: str | None = None  # why it cannot be saved or loaded
    kind: LayerKind | None = None
    # The rest is true of the whole tensor if any rank says so of its shard.
    is_held: bool = False  # by the optimizer
    is_trained: bool = False
    wants_master: bool = False
    has_master: bool = False
    slot_types: Mapping[str, str] = field(default_factory=dict)  # of those that a step makes
    place: tuple[int, int] | None = None  # in the optimizer, if that has the tensor itself
    betas: tuple[float, ...] = ()
    first_name: str = ""  # the same for all the names of a tied tensor
    chunks: frozenset[int] = frozenset()  # the numbers of the pipeline's chunks that have it


@dataclass(frozen=True)
class Report:
    """What one rank has."""

    chunks: list[list[list[WholeTensor]]]  # in each chunk, each tensor under all its names
    kinds: set[str]  # of its optimizers


@dataclass
class Outline:
    tensors: dict[str, WholeTensor] = field(default_factory=dict)
    optimizer: str | None = None  # its kind
    problems: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, reports: Sequence[Report]) -> "Outline":
        kinds = sorted({kind for report in reports for kind in report.kinds})
        outline, numbers = cls(optimizer=min(kinds, default=None)), dict[frozenset[str], int]()
        if kinds[1:]:
            outline.problems.append(f"the optimizers are of several kinds: {', '.join(kinds)}")
        for chunk in (chunk for report in reports for chunk in report.chunks):
            names = frozenset(each.name for tied in chunk for each in tied)
            number = numbers.setdefault(names, len(numbers))  # replicas and shards share it
            for tied in chunk:
                outline._add(tied, number)
        firsts = outline.tensors
        outline.tensors = {
            name: replace(
                firsts[each.first_name],
                name=name,
                shape=each.shape,
                transposed=each.transposed,
                kind=each.kind,
            )
            for name, each in firsts.items()
        }
        return outline

    def _add(self, tied: Sequence[WholeTensor], chunk: int) -> None:
        """What is not particular to a name gathers under the first."""
        known = (self.tensors[each.name].first_name for each in tied if each.name in self.tensors)
        first = next(known, tied[0].name)
        for new in tied:
            old = self.tensors.get(new.name) or replace(new, first_name=first)
            self.tensors[new.name] = old
            if _form(old) != _form(new) or old.first_name != first:
                self.problems.append(
                    f"different tensors have the name {new.name}: each stage must keep the "
                    "names that its layers have in the whole model"
                )
        self.tensors[first] = _joined(self.tensors[first], tied[0], chunk)


_OF_ANY_SHARD = (
    "obstacle",
    "is_held",
    "is_trained",
    "wants_master",
    "has_master",
    "slot_types",
    "place",
    "betas",
)


def _form(tensor: WholeTensor) -> object:
    return tensor.shape, tensor.dtype, tensor.is_buffer


def _joined(old: WholeTensor, new: WholeTensor, chunk: int) -> WholeTensor:
    news = {name: getattr(new, name) for name in _OF_ANY_SHARD if not getattr(old, name)}
    if chunk in old.chunks and not any(news.values()):
        return old
    return replace(old, chunks=old.chunks | {chunk}, **news)
