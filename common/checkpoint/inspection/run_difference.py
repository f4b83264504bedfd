"""What differs between two runs' folders: each checkpoint against the one of the same name."""

from collections.abc import Callable
from dataclasses import replace

from sameloss.common.checkpoint.inspection import difference
from sameloss.common.checkpoint.inspection.difference import Change, Difference
from sameloss.common.checkpoint.inspection.folders import is_checkpoint_file
from sameloss.common.checkpoint.inspection.opened import Checkpoint
from sameloss.common.checkpoint.inspection.run_folders import Member, Run
from sameloss.common.checkpoint.mapping.storage import Storage
from sameloss.common.errors import CheckpointError


def compare_runs(
    old: Run, new: Run, storage: Storage, compare: Callable[[Checkpoint, Checkpoint], Difference]
) -> Difference:
    """Compare two runs' checkpoints. Logs and other files beside them are only named."""
    if damage := old.damage + new.damage:
        raise CheckpointError(damage[0])
    found = Difference(notes=old.notes + new.notes)
    skipped = [each.name for each in old.others + new.others]
    before, after = ({each.name: each for each in run.members} for run in (old, new))
    for name in before | after:
        opened = [_open(side[name], storage, skipped) for side in (before, after) if name in side]
        if len(opened) == 2:
            found.add(compare(*opened), "" if name == "." else f"{name}/")
        else:
            difference.require_readable(opened[0])
            kind = difference.MISSING if name in before else difference.ADDED
            found.changes.append(Change(kind, name, "a checkpoint"))
    latest = [run.latest.name if run.latest else "none" for run in (old, new)]
    if latest[0] != latest[1]:
        found.changes.append(Change(difference.VALUES, "latest", " -> ".join(latest)))
    if skipped:
        found.notes.append(f"Not compared: {', '.join(dict.fromkeys(skipped))}.")
    return found


def _open(member: Member, storage: Storage, skipped: list[str]) -> Checkpoint:
    checkpoint = member.open(storage)
    if member.name != ".":
        return checkpoint
    kept = {name: path for name, path in checkpoint.others.items() if is_checkpoint_file(path)}
    skipped += [name for name in checkpoint.others if name not in kept]
    return replace(checkpoint, others=kept)
