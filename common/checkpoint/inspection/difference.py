"""What differs between two checkpoints: whole tensors by name, plain values, and other files."""

import filecmp
import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from sameloss.common.checkpoint import formats
from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor, Value
from sameloss.common.checkpoint.formats.views import Advance
from sameloss.common.checkpoint.inspection import gaps, numbers, reordering
from sameloss.common.checkpoint.inspection.opened import Checkpoint
from sameloss.common.checkpoint.inspection.renaming import pair_up
from sameloss.common.errors import CheckpointError
from sameloss.common.state.distances import unequal

MISSING, ADDED, RENAMED = "Missing from the new one", "Only in the new one", "Renamed"
RESHAPED, RECAST, CHANGED, VALUES = "Reshaped", "Recast", "Changed tensors", "Changed values"
KINDS = (MISSING, ADDED, RENAMED, RESHAPED, RECAST, CHANGED, VALUES)


@dataclass(frozen=True)
class Change:
    kind: str
    name: str
    detail: str
    relative: float = 0.0
    suspect: str = ""


@dataclass
class Difference:
    rtol: float = 0.0
    changes: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tensors: int = 0  # how many were compared
    values: int = 0
    tolerated: list[tuple[float, str]] = field(default_factory=list)  # gaps within `rtol`
    with_nan: list[str] = field(default_factory=list)  # in the same places on both sides
    refused: list[str] = field(default_factory=list)  # the files that could not be read
    unknown: list[str] = field(default_factory=list)  # what two models' files leave open
    same_weights: int = 0  # how many, if two models were compared and no weight differs

    def add(self, part: "Difference", prefix: str) -> None:
        """Take in what differs in one of a run's checkpoints."""
        self.changes += [replace(each, name=prefix + each.name) for each in part.changes]
        self.notes += part.notes
        self.tensors += part.tensors
        self.values += part.values
        self.tolerated += [(gap, prefix + name) for gap, name in part.tolerated]
        self.with_nan += [prefix + name for name in part.with_nan]
        self.refused += part.refused
        self.unknown += part.unknown


def compare(old: Checkpoint, new: Checkpoint, rtol: float, advance: Advance) -> Difference:
    """Compare two checkpoints. Raises CheckpointError if one is damaged or wholly unreadable."""
    found = Difference(rtol)
    for each in (old, new):
        require_readable(each)
        found.notes += each.contents.notes + each.unjoined
        found.notes += [f"Unusable: {reason}." for reason in each.unusable]
        found.refused += each.refused
    if foreign := [*old.foreign, *new.foreign]:
        first = old.foreign.get(foreign[0]) or new.foreign[foreign[0]]
        found.notes.append(f"{first}. Such files are compared by their bytes.")
    if _need_translating(old, new):
        old, new = _canonical(old), _canonical(new)
        found.notes.append("Compared under the portable checkpoint's names, without generators.")
    before, after = ({**each.contents.tensors, **each.contents.values} for each in (old, new))
    renamed = pair_up([n for n in before if n not in after], [n for n in after if n not in before])
    for name, one in before.items():
        other, how = renamed.get(name, (name, ""))
        if how:
            found.changes.append(Change(RENAMED, name, f"is now {other}", suspect=how))
        if other not in after:
            found.changes.append(Change(MISSING, name, describe(one)))
        elif isinstance(one, StoredTensor) and isinstance(two := after[other], StoredTensor):
            try:
                _compare_tensors(found, name, one, two, advance)
            except CheckpointError as error:
                raise CheckpointError(f"{error}, in {name}") from None
        else:
            _compare_values(found, name, one, after[other])
    known = {*before, *(other for other, _ in renamed.values())}
    found.changes += [Change(ADDED, n, describe(v)) for n, v in after.items() if n not in known]
    for name in sorted(old.others | new.others):
        if name not in old.others or name not in new.others:
            found.changes.append(Change(ADDED if name in new.others else MISSING, name, "a file"))
        elif not _are_same_files(old.others[name], new.others[name]):
            found.changes.append(Change(VALUES, name, "a file, with other bytes"))
    for record in old.contents.records + new.contents.records:
        record.verify()
    return found


def require_readable(checkpoint: Checkpoint) -> None:
    if errors := checkpoint.damage or ([] if checkpoint.has_state else checkpoint.refused):
        raise CheckpointError(errors[0])


def _are_same_files(old: Path, new: Path) -> bool:
    """A side file may be a socket or a link to nothing, which has no bytes to compare."""
    if not (old.is_file() and new.is_file()):
        return old.is_file() == new.is_file()
    return filecmp.cmp(old, new, shallow=False)


def describe(entry: StoredTensor | Value) -> str:
    if isinstance(entry, StoredTensor):
        return f"{entry.dtype} {list(entry.shape)}"
    text = repr(entry[:100] if isinstance(entry, list | str) else entry)
    return text if len(text) <= 90 else f"{text[:89]}…"


def _compare_tensors(
    found: Difference, name: str, old: StoredTensor, new: StoredTensor, advance: Advance
) -> None:
    found.tensors += 1
    turned = "the matrix is transposed"
    if old.shape != new.shape:
        suspect = turned if gaps.is_transposed(old, new, found.rtol) else ""
        detail = f"{describe(old)} -> {describe(new)}"
        found.changes.append(Change(RESHAPED, name, detail, suspect=suspect))
        return
    gap, suspect = gaps.measure(old, new, advance), ""
    if gap.has_nan:
        found.with_nan.append(name)
    detail = f"gap {gap.largest:.3g}, {gap.relative:.2g} of its largest value"
    if math.isinf(gap.largest):
        detail = "NaN or an infinity on one side"
    elif not gap.scales[0]:
        detail = f"gap {gap.largest:.3g}, from all zeros"
    elif not gap.scales[1]:
        detail = f"gap {gap.largest:.3g}, to all zeros"
    if gap.differs and gap.roundings:
        suspect = "the {} values are the others rounded to {}".format(*gap.roundings[0])
    elif gap.differs and gap.scales[0] == gap.scales[1] and gaps.is_transposed(old, new):
        suspect = turned
    elif gap.differs and gap.scales[0] == gap.scales[1] and (which := reordering.of(old, new)):
        suspect = f"the same {which} are there in another order, as after a wrong merge"
    if old.dtype != new.dtype:
        detail = f"{old.dtype} -> {new.dtype}, {detail if gap.differs else 'with equal values'}"
        found.changes.append(Change(RECAST, name, detail, gap.relative, suspect))
    elif gap.differs and numbers.is_float(old.dtype) and gap.relative <= found.rtol > 0:
        found.tolerated.append((gap.relative, name))
    elif gap.differs:
        found.changes.append(Change(CHANGED, name, detail, gap.relative, suspect))


def _compare_values(
    found: Difference, name: str, old: StoredTensor | Value, new: StoredTensor | Value
) -> None:
    found.values += 1
    pairs, where = [(old, new)], ""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs, where = list(zip(old, new, strict=True)), "at [{}]: "
    elif isinstance(old, list) and isinstance(new, list):
        where = f"from {len(old)} items to {len(new)}: "
    for index, (a, b) in enumerate(pairs):
        if isinstance(a, float) and isinstance(b, float):
            if not unequal(a, b):
                continue
            if a and abs(a - b) / abs(a) <= found.rtol:
                found.tolerated.append((abs(a - b) / abs(a), name))
                continue
        elif a == b and isinstance(a, bool) == isinstance(b, bool):
            continue
        detail = f"{where.format(index)}{describe(a)} -> {describe(b)}"
        found.changes.append(Change(VALUES, name, detail))
        return


def _need_translating(old: Checkpoint, new: Checkpoint) -> bool:
    """Our trainers' names and padding depend on the framework, the format and the layout."""
    if not (old.manifest and new.manifest):
        return False
    forms = {(each.kind, each.layout) for each in (old.manifest, new.manifest)}
    return len(forms) > 1 and any(kind in formats.CANONICAL for kind, _ in forms)


def _canonical(checkpoint: Checkpoint) -> Checkpoint:
    contents, manifest = checkpoint.contents, checkpoint.manifest
    assert manifest
    translate = formats.CANONICAL.get(manifest.kind)
    tensors = translate(contents, manifest) if translate else contents.tensors
    values = {name: each for name, each in contents.values.items() if name.startswith("manifest/")}
    extra = {name: path for name, path in checkpoint.others.items() if "/" in name}
    return replace(checkpoint, contents=Contents(tensors, values), others=extra)
