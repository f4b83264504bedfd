"""Says which blocks of the original's tensors a tensor of the port has, where that is not simply
one whole tensor: as a mapping says, as the weight of its layer lies, or as the shapes suggest."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sameloss.common.checkpoint.mapping.arranging import Arrangement
from sameloss.common.checkpoint.mapping.rules import Match
from sameloss.common.errors import require
from sameloss.common.state.blocks import Block, area, joined, matrix_shape, slab
from sameloss.common.wording import abridged
from sameloss.suite.check.against.pairing import by_layer, last_word, owner
from sameloss.suite.check.probe.trace import Tensor, Trace

MOST_FUSED = 3
HEADS = ("num_key_value_heads", "num_query_groups_per_partition", "num_heads", "n_head")


class Guess(NamedTuple):
    """One of the usual ways to arrange what neither the values nor a mapping place."""

    by_head: bool = False  # whether a fused projection is grouped by key head
    is_outer: bool = False  # whether neighbouring ranks have the same shard, and not the next one


GUESSES = (Guess(), Guess(by_head=True), Guess(is_outer=True))


@dataclass(frozen=True)
class Claim:
    """Says that a tensor of the port is one of the original's, or has some blocks of it."""

    port: str
    source: str
    blocks: tuple[Block, ...] = ()
    ranks: tuple[int, ...] = ()  # if only some of those that hold the tensor have these blocks
    is_guess: bool = False


def of_blocks(name: str, blocks: Sequence[Block], is_guess: bool = False) -> list[Claim]:
    by_source = defaultdict(list)
    for block in blocks:
        by_source[block.source].append(block)
    return [Claim(name, source, tuple(own), (), is_guess) for source, own in by_source.items()]


def mapped(original: Trace, port: Trace, match: Match) -> list[Claim]:
    """Apply one rule of a mapping. Raises UsageError if it does not fit the tensors."""
    for name in match.stored:
        require(name in original.tensors, f"the original has no tensor {name}")
    theirs = [(*port.tensors[name].shape,) for name in match.own]
    ours = tuple((*original.tensors[name].shape,) for name in match.stored)
    arrangement = Arrangement.of(match, theirs)
    require(
        arrangement.stored == ours,
        f"{' + '.join(match.own[:3])} cannot become {abridged(match.stored, 3)}: the shapes are "
        f"{' + '.join(str(list(each)) for each in theirs[:3])} and "
        f"{abridged([list(each) for each in ours], 3)}",
    )
    if len(theirs) == len(ours) == 1 and not (match.transposed and len(ours[0]) > 1):
        return [Claim(match.own[0], match.stored[0])]
    return [claim for expert in range(match.experts) for claim in _of_expert(arrangement, expert)]


def _of_expert(arrangement: Arrangement, expert: int) -> Iterator[Claim]:
    """Place one expert's rows. In the matrix of a stack, they come after those of the others."""
    match = arrangement.match
    names, sources = match.names_of(expert)
    theirs, ours = arrangement.of_one_expert
    is_turned = match.transposed and len(ours[0]) > 1
    require(
        len(ours[0]) <= 2 or not (is_turned or match.stacked),
        f"a check can transpose or stack only matrices and vectors, and {names[0]} has more axes",
    )
    for claim in _joined(sources, ours, names, theirs, match.groups):
        blocks = [replace(each, transposed=is_turned) for each in claim.blocks]
        if match.stacked == "stored":
            rows = expert * matrix_shape(ours[sources.index(claim.source)])[0]
            blocks = [replace(each, source_row=each.source_row + rows) for each in blocks]
        elif match.stacked:
            height, width = matrix_shape(theirs[names.index(claim.port)])
            down, right = (0, expert * width) if is_turned else (expert * height, 0)
            blocks = [replace(b, row=b.row + down, column=b.column + right) for b in blocks]
        yield replace(claim, blocks=tuple(blocks))


def following(original: Trace, port: Trace, name: str, weight: Claim) -> Iterator[Claim]:
    """Place a bias, or another vector of a layer, as the rows of the layer's weight lie."""
    tensor, source = port.tensors[name], original.tensors[weight.source]
    wanted = source.name.removesuffix(last_word(source.name)) + last_word(tensor.name)
    for each in (wanted, wanted + weight.source.removeprefix(source.name)):
        if not (other := original.tensors.get(each)):
            continue
        length = math.prod(other.shape)
        if math.prod(tensor.shape) == length and _has_all_rows(weight, source):
            yield replace(weight, port=name, source=each, blocks=())
        elif len(tensor.shape) == 1 and length in matrix_shape(source.shape):
            by_rows = length == matrix_shape(source.shape)[0]
            ranges = (
                (b.row, b.source_row, b.height) if by_rows else (b.column, b.source_column, b.width)
                for b in weight.blocks
            )
            blocks = tuple(Block(each, 0, at, 0, to, 1, n) for at, to, n in dict.fromkeys(ranges))
            if blocks and all(b.column + b.width <= tensor.shape[0] for b in blocks):
                yield replace(weight, port=name, source=each, blocks=blocks)
        return


def is_chunk(ours: Tensor, theirs: Tensor) -> bool:
    """Whether one of them could be an equal shard of the other."""
    return _chunked_axis(ours, theirs) is not None or _chunked_axis(theirs, ours) is not None


def chunks(original: Trace, port: Trace, ours: str, theirs: str, guess: Guess) -> Iterator[Claim]:
    """Guess that the ranks hold equal shards in their own order, on the side that has shards."""
    source, tensor = original.tensors[ours], port.tensors[theirs]
    is_ports = (axis := _chunked_axis(source, tensor)) is not None
    trace, shard, whole = (port, tensor, source) if is_ports else (original, source, tensor)
    axis = axis if is_ports else _chunked_axis(tensor, source)
    assert axis is not None
    holders = sorted(r for t in trace.tensors.values() if t.name == shard.name for r in t.ranks)
    length, count = shard.shape[axis], whole.shape[axis] // shard.shape[axis]
    if len(holders) % count:
        return
    stride = len(holders) // count if guess.is_outer else 1
    for rank in shard.ranks if is_ports else shard.ranks[:1]:
        start = holders.index(rank) // stride % count * length
        starts = (0, start) if is_ports else (start, 0)
        if block := slab(ours, shard.shape, axis, *starts, length):
            yield Claim(theirs, ours, (block,), (rank,) if is_ports else (), True)


def fused(
    original: Trace, port: Trace, ours: Sequence[str], theirs: Sequence[str], guess: Guess
) -> Iterator[Claim]:
    """Guess that a matrix on one side is those of the next few sibling layers on the other, in the
    order in which they are called."""
    traces = original, port
    sides = [
        [name for names in by_layer(t, left) for name in names if len(t.tensors[name].shape) == 2]
        for t, left in zip(traces, (ours, theirs), strict=True)
    ]
    taken: list[set[str]] = [set(), set()]
    for side, trace in enumerate(traces):
        other = traces[1 - side]
        runs, plain = (
            _runs(other, sides[1 - side]),
            {(*other.tensors[n].shape,) for n in sides[1 - side]},
        )
        for name in (each for each in sides[side] if each not in taken[side]):
            shape = (*trace.tensors[name].shape,)
            # If its shape is also that of a single tensor, only the name of its parent can tell.
            candidates = runs[shape, owner(owner(name))] or (
                [] if shape in plain else runs[shape, None]
            )
            if not (run := next(filter(taken[1 - side].isdisjoint, candidates), None)):
                continue
            shapes = [other.tensors[each].shape for each in run]
            groups = _heads(traces, side, name, run, shapes) if guess.by_head else 1
            both = [(run, shapes), ([name], [list(shape)])][:: 1 if side else -1]
            yield from (replace(c, is_guess=True) for c in _joined(*both[0], *both[1], groups))
            taken[side].add(name)
            taken[1 - side].update(run)


def described(claims: Sequence[Claim], source: Tensor) -> str:
    """Word how the port holds one of the original's tensors, unless it is simply the same."""
    blocks = [block for claim in claims for block in claim.blocks]
    if not blocks:
        return ""
    words = ["transposed"] if any(block.transposed for block in blocks) else []
    if (share := area(blocks) / math.prod(source.shape)) < 1:
        return f"only {share:.0%} of it"
    claim = claims[0]
    if len(claims) > 1:
        words.append("split")
    elif area(claim.blocks) == math.prod(source.shape) and len(blocks) == 1 and not words:
        words.append(f"from row {blocks[0].row} on" if blocks[0].row else "at its start")
    if len(claim.blocks) > 1:
        words.append(f"in {len(claim.blocks)} blocks")
    return ", ".join(words)


def _joined(
    sources: Sequence[str],
    ours: Sequence[Sequence[int]],
    names: Sequence[str],
    theirs: Sequence[Sequence[int]],
    groups: int,
) -> list[Claim]:
    blocks = defaultdict(list)
    rows = ([shape[0] for shape in side] for side in (theirs, ours))
    for own, start, other, source_start, count in joined(next(rows), next(rows), groups):
        if block := slab(sources[other], theirs[own], 0, start, source_start, count):
            blocks[names[own]].append(block)
    return [claim for name, own in blocks.items() for claim in of_blocks(name, own)]


def _has_all_rows(claim: Claim, source: Tensor) -> bool:
    return all(b.height == matrix_shape(source.shape)[0] and not b.row for b in claim.blocks)


def _chunked_axis(whole: Tensor, shard: Tensor) -> int | None:
    if len(whole.shape) != len(shard.shape) or 0 in shard.shape:
        return None
    axes = [at for at, length in enumerate(whole.shape) if length != shard.shape[at]]
    return axes[0] if len(axes) == 1 and not whole.shape[axes[0]] % shard.shape[axes[0]] else None


def _runs(trace: Trace, names: Sequence[str]) -> dict[object, list[Sequence[str]]]:
    """List the runs of sibling matrices by their joined shape and their parent, or None for any."""
    found: dict[object, list[Sequence[str]]] = defaultdict(list)
    for start in range(len(names)):
        for run in (names[start : start + count] for count in range(MOST_FUSED, 1, -1)):
            kinds = {(owner(owner(name)), trace.tensors[name].shape[1]) for name in run}
            if len(run) > 1 and len(kinds) == 1:
                ((parent, width),) = kinds
                shape = sum(trace.tensors[name].shape[0] for name in run), width
                found[shape, parent].append(run)
                found[shape, None].append(run)
    return found


def _heads(
    traces: Sequence[Trace], side: int, name: str, parts: Sequence[str], shapes: list[list[int]]
) -> int:
    """Count the key heads, from the settings of the layers around the projections."""
    rows = math.gcd(*(shape[0] for shape in shapes))
    for trace, each in ((traces[side], name), (traces[1 - side], parts[0])):
        layer = trace.layers.get(owner(owner(each)))
        settings = layer.settings if layer else {}
        counts = [rows / settings["head_dim"]] if settings.get("head_dim") else []
        for count in (*counts, *filter(None, map(settings.get, HEADS))):
            if count == int(count) and not rows % count:
                return int(count)
    return 1
