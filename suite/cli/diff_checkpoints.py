"""What `sameloss diff` does with two checkpoints."""

from collections import Counter
from pathlib import Path

from sameloss.common.checkpoint.inspection import difference
from sameloss.common.checkpoint.inspection.difference import Difference
from sameloss.common.checkpoint.inspection.opening import (
    Checkpoint,
    latest_of,
    members_of,
    open_checkpoint,
)
from sameloss.common.errors import CheckpointError
from sameloss.suite.report.checkpoint_text import progress, say, say_rows
from sameloss.suite.report.text import counted, one_line

ROWS = 20


def main(old_path: Path, new_path: Path, rtol: float) -> int:
    try:
        with progress() as start:
            old, new = _open(old_path), _open(new_path)
            found = difference.compare(old, new, rtol, start(old.size + new.size))
    except CheckpointError as error:  # it may quote a file's own text
        raise CheckpointError(one_line(str(error))) from None
    for label, each in (("Old", old), ("New", new)):
        say(f"{label}: {each.path}, {each.format}")
    for kind in difference.KINDS:
        changes = sorted((c for c in found.changes if c.kind == kind), key=lambda c: -c.relative)
        if changes:
            say()
            say(f"{kind} ({len(changes):,})")
            say_rows(
                [(c.name, c.detail) for c in changes], 3 if kind == difference.RENAMED else ROWS
            )
    say()
    for suspect, count in Counter(c.suspect for c in found.changes if c.suspect).most_common(ROWS):
        first = next(c.name for c in found.changes if c.suspect == suspect)
        say(f"Suspect: {suspect}, in {first}" + f" and {count - 1:,} more" * (count > 1) + ".")
    if names := found.with_nan:
        say(f"Both have NaN in the same places, in {counted(len(names), 'tensor')}: {names[0]}.")
    for note in found.notes:
        say(note)
    say(_verdict(found))
    return int(bool(found.changes))


def _open(path: Path) -> Checkpoint:
    if members := members_of(path):
        if not (latest := latest_of(path)):
            raise CheckpointError(f"{path} holds several checkpoints: name one, as {members[-1]}")
        path = latest
    return open_checkpoint(path)


def _verdict(found: Difference) -> str:
    compared = f"{counted(found.tensors, 'tensor')} and {counted(found.values, 'value')} compared"
    if found.tolerated:
        gap, name = max(found.tolerated)
        compared += f"; {len(found.tolerated):,} within --rtol, the farthest {name} at {gap:.2g}"
    if found.changes and all(each.kind == difference.RENAMED for each in found.changes):
        return f"Different in names only: {compared}"
    if found.changes:
        return f"Different: {counted(len(found.changes), 'change')}; {compared}"
    return f"Same: {compared}"
