"""What differs between two runs' folders: each checkpoint against the one of the same name."""

from dataclasses import replace

from sameloss.common.checkpoint.inspection import difference
from sameloss.common.checkpoint.inspection.difference import Change, Difference
from sameloss.common.checkpoint.inspection.findings import Start
from sameloss.common.checkpoint.inspection.folders import is_checkpoint_file
from sameloss.common.checkpoint.inspection.opened import Checkpoint
from sameloss.common.checkpoint.inspection.run_folders import Member, Run
from sameloss.common.errors import CheckpointError


def compare_runs(old: Run, new: Run, rtol: float, start: Start) -> Difference:
    """Compare two runs' checkpoints. Logs and other files beside them are only named."""
    if damage := old.damage + new.damage:
        raise CheckpointError(damage[0])
    found = Difference(rtol, notes=old.notes + new.notes)
    skipped = [each.name for each in old.others + new.others]
    before, after = ({each.name: each for each in run.members} for run in (old, new))
    for name in before | after:
        opened = [_open(side[name], skipped) for side in (before, after) if name in side]
        if len(opened) == 2:
            one, other = opened
            part = difference.compare(one, other, rtol, start(one.size + other.size))
            found.add(part, "" if name == "." else f"{name}/")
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


def latest_alone(run: Run) -> Checkpoint:
    """What stands for a run that is compared with one checkpoint. The rest is named."""
    if run.damage:
        raise CheckpointError(run.damage[0])
    latest = next((each for each in run.members if each.path == run.latest), None)
    if not latest:
        example = max(reversed(run.members), key=lambda each: each.is_numbered).path
        raise CheckpointError(f"{run.path} holds several checkpoints: name one, as {example}")
    checkpoint = latest.open()
    if rest := [each.name for each in run.members if each is not latest]:
        listed = ", ".join("the files at its top" if name == "." else name for name in rest)
        checkpoint.contents.notes.append(f"Not compared in {run.path}: {listed}.")
    return checkpoint


def _open(member: Member, skipped: list[str]) -> Checkpoint:
    checkpoint = member.open()
    if member.name != ".":
        return checkpoint
    kept = {name: path for name, path in checkpoint.others.items() if is_checkpoint_file(path)}
    skipped += [name for name in checkpoint.others if name not in kept]
    return replace(checkpoint, others=kept)
