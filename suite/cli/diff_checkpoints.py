"""What `sameloss diff` does with two checkpoints, or with two runs' folders of them."""

from collections import Counter
from pathlib import Path

from sameloss.common.checkpoint.conversion import comparing
from sameloss.common.checkpoint.formats.views import Start
from sameloss.common.checkpoint.inspection import difference
from sameloss.common.checkpoint.inspection.difference import Difference
from sameloss.common.checkpoint.inspection.opened import Checkpoint
from sameloss.common.checkpoint.inspection.opening import open_checkpoint
from sameloss.common.checkpoint.inspection.run_difference import compare_runs
from sameloss.common.checkpoint.inspection.run_folders import Run, open_run
from sameloss.common.checkpoint.mapping.files import load_mapping
from sameloss.common.checkpoint.mapping.rules import Rules
from sameloss.common.checkpoint.mapping.storage import Storage
from sameloss.common.errors import CheckpointError
from sameloss.common.wording import abridged
from sameloss.suite.report import streams
from sameloss.suite.report.checkpoint_text import progress, say, say_rows
from sameloss.suite.report.text import counted, one_line

ROWS = 20


def main(old_path: Path, new_path: Path, rtol: float, mapping: Path | None) -> int:
    rules = load_mapping(mapping) if mapping else None
    try:
        with progress() as start:
            found, titles = _compare(old_path, new_path, rtol, rules, start)
    except CheckpointError as error:  # it may quote a file's own text
        raise CheckpointError(one_line(str(error))) from None
    for label, title in zip(("Old", "New"), titles, strict=True):
        say(f"{label}: {title}")
    for kind in difference.KINDS:
        changes = sorted((c for c in found.changes if c.kind == kind), key=lambda c: -c.relative)
        if changes:
            say()
            say(f"{kind} ({len(changes):,})")
            say_rows(
                [(c.name, c.detail) for c in changes], 3 if kind == difference.RENAMED else ROWS
            )
    say()
    for suspect, _ in Counter(c.suspect for c in found.changes if c.suspect).most_common(ROWS):
        places = [c.name for c in found.changes if c.suspect == suspect]
        say(f"Suspect: {suspect}, in {abridged(places)}.")
    if names := found.with_nan:
        say(f"Both have NaN in the same places, in {counted(len(names), 'tensor')}: {names[0]}.")
    for note in dict.fromkeys(found.notes):
        say(note)
    for reason in dict.fromkeys(found.unknown):
        say(f"{reason}.")
    if found.same_weights:
        say(f"The weights are the same, in {counted(found.same_weights, 'tensor')}.")
    say(_verdict(found))
    for line in dict.fromkeys(found.refused):
        streams.complain(one_line(line))
    if found.unknown and not found.changes:
        return 2
    return 2 if found.refused else int(bool(found.changes))


def _compare(
    old_path: Path, new_path: Path, rtol: float, rules: Rules | None, start: Start
) -> tuple[Difference, list[str]]:
    """What differs, and a title for each side."""

    def compare(old: Checkpoint, new: Checkpoint) -> Difference:
        advance = start(old.size + new.size)
        if rules or comparing.are_models(old, new):
            return comparing.compare_models(old, new, rules or Rules({}), rtol, advance)
        return difference.compare(old, new, rtol, advance)

    storage = rules.storage if rules else Storage()
    old_run, new_run = open_run(old_path), open_run(new_path)
    if old_run and new_run:
        titles = [f"{r.path}, {counted(len(r.members), 'checkpoint')}" for r in (old_run, new_run)]
        return compare_runs(old_run, new_run, storage, compare), titles
    old = _latest_alone(old_run, storage) if old_run else open_checkpoint(old_path, storage)
    new = _latest_alone(new_run, storage) if new_run else open_checkpoint(new_path, storage)
    return compare(old, new), [f"{each.path}, {each.format}" for each in (old, new)]


def _latest_alone(run: Run, storage: Storage) -> Checkpoint:
    """What stands for a run that is compared with one checkpoint. The rest is named."""
    latest = run.chosen()
    checkpoint = latest.open(storage)
    if rest := [each.name for each in run.members if each is not latest]:
        listed = ", ".join("the files at its top" if name == "." else name for name in rest)
        checkpoint.contents.notes.append(f"Not compared in {run.path}: {listed}.")
    return checkpoint


def _verdict(found: Difference) -> str:
    compared = f"{counted(found.tensors, 'tensor')} and {counted(found.values, 'value')} compared"
    if found.tolerated:
        gap, name = max(found.tolerated)
        compared += f"; {len(found.tolerated):,} within --rtol, the farthest {name} at {gap:.2g}"
    if found.refused:
        return f"Cannot tell, with {counted(len(set(found.refused)), 'file')} not read: {compared}"
    if found.changes and all(each.kind == difference.RENAMED for each in found.changes):
        return f"Different in names only: {compared}"
    if found.changes:
        return f"Different: {counted(len(found.changes), 'change')}; {compared}"
    if found.unknown:
        return f"Cannot tell, though no difference was found: {compared}"
    return f"Same: {compared}"
