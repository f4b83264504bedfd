"""What `sameloss inspect` prints: the summary first, and then the lists."""

from collections.abc import Iterable
from pathlib import Path

from sameloss.common.checkpoint.inspection.difference import describe
from sameloss.common.checkpoint.inspection.findings import Findings, RunFindings
from sameloss.common.checkpoint.inspection.names import CHECKPOINT
from sameloss.common.wording import abridged
from sameloss.suite.report.checkpoint_text import say, say_rows
from sameloss.suite.report.text import counted

IN_JSON = ", which --json lists"
SHORT = 12  # rows, in the lists that matter less
LABELS = {
    "whole": "whole",
    "nan": "has NaN",
    "unusable": "UNUSABLE",
    "refused": "NOT READ",
    "damaged": "DAMAGED or unfinished",
}


def say_run(found: RunFindings) -> None:
    path, listed = found.run.path, found.listed
    if not listed:
        return
    whole = sum(each.verdict == "whole" for each in listed.values())
    say(f"{path}: {counted(len(listed), 'checkpoint')}, of which {whole} whole")
    say_rows([(name, _row(each, found.run.latest)) for name, each in listed.items()], len(listed))
    for each in listed.values():
        if each is not found.loaded:
            _say_unusable(each)
    _say_not_read(found.not_read, path)
    _say_notes(found.notes)
    if any(each.unchecked for each in listed.values()):
        say("Some of their files have no checksums. Inspect one checkpoint to see which.")
    if found.loaded:
        say_checkpoint(found.loaded)


def _row(found: Findings, latest: Path | None) -> str:
    parts, summary = [LABELS[found.verdict]], found.summary
    if summary and summary.step is not None:
        parts.append(f"step {summary.step}")
    if summary and (lacks := [kind for kind, names in summary.kinds.items() if not names]):
        parts.append(f"no {', '.join(lacks)}")
    if nan := next((name for name, health in found.health.items() if health.nan), None):
        parts.append(f"first in {nan}, in {_names(found.health[nan].files, found.path)}")
    if found.path == latest:
        parts.append("latest")
    return "; ".join(parts)


def _say_unusable(found: Findings) -> None:
    for reason in found.checkpoint.unusable:
        say(f"Unusable: {reason}.")


def _say_notes(notes: list[str]) -> None:
    for note in notes[:SHORT]:
        say(note)
    if left := len(notes[SHORT:]):
        say(f"… and {counted(left, 'other note')}{IN_JSON}")


def _say_not_read(paths: Iterable[Path], root: Path) -> None:
    """The list is cut short, so a file that may hold tensors comes first."""
    if ordered := sorted(paths, key=lambda each: not CHECKPOINT.fullmatch(each.name)):
        say(f"Not read: {_names(ordered, root)}.")


def say_checkpoint(found: Findings) -> None:
    if not found.summary:
        return
    checkpoint, summary, contents = found.checkpoint, found.summary, found.checkpoint.contents
    elements = sum(each.size for each in contents.tensors.values())
    tensors = counted(len(contents.tensors), "tensor")
    say(f"{checkpoint.path}: {checkpoint.format}, {tensors}, {elements:,} elements")
    if manifest := checkpoint.manifest:
        say(
            f"Step {manifest.step}, {manifest.consumed_samples} samples consumed, "
            f"saved by {manifest.framework} in layout {manifest.layout}"
        )
    else:
        say(
            f"Step {summary.step}, from {summary.step_from}"
            if summary.step_from
            else "Step: unknown"
        )
    say(f"Parameters: {summary.parameters:,}, with any buffers")
    say(f"Types: {', '.join(f'{name} ({n:,})' for name, n in summary.dtypes.items()) or 'none'}")
    has = [kind for kind, names in summary.kinds.items() if names]
    lacks = [kind for kind in summary.kinds if kind not in has]
    not_found = f" Not found: {', '.join(lacks)}." if lacks else ""
    say(f"State: {', '.join(has) or 'none'}.{not_found}")
    say(f"Integrity: {_integrity(found)}")
    _say_unusable(found)
    if not manifest:
        _say_not_read(checkpoint.others.values(), checkpoint.path)
    _say_notes(checkpoint.notes)
    health = found.health.items()
    weights_first = dict.fromkeys([*summary.kinds["weights"], *contents.tensors])
    places = {name: _names(each.files, checkpoint.path) for name, each in health if each.files}
    for title, rows in {
        "NaN": [(n, f"{h.nan:,} in {places[n]}") for n, h in health if h.nan],
        "Infinite": [(n, f"{h.infinite:,} in {places[n]}") for n, h in health if h.infinite],
        "All zero": [(n, describe(contents.tensors[n])) for n, h in health if h.is_zero],
        "Tensors": [(name, describe(contents.tensors[name])) for name in weights_first],
        "Values": [(name, describe(each)) for name, each in contents.values.items()],
    }.items():
        if rows:
            say()
            say(f"{title} ({len(rows):,})")
            say_rows(rows, 40 if title == "Tensors" else SHORT, IN_JSON)


def _integrity(found: Findings) -> str:
    if found.damage:
        return f"DAMAGED, in {counted(len(found.damage), 'place')}."
    if found.refused:
        return f"unknown, with {counted(len(found.refused), 'file')} NOT READ."
    if found.checkpoint.unusable:
        return "UNUSABLE as a model, though no file is cut."
    nan = sum(bool(each.nan) for each in found.health.values())
    verdict = f"whole, but with NaN in {counted(nan, 'tensor')}." if nan else "whole."
    if foreign := found.checkpoint.foreign:
        verdict += f" That leaves out {counted(len(foreign), 'file')} of other formats."
    if verified := found.checkpoint.verified:
        return f"{verdict} All {verified} files match their checksums."
    if records := found.checkpoint.contents.records:
        verdict += f" All {len(records):,} checksums match."
    if unchecked := found.unchecked:
        where = f" in {_names(unchecked, found.path)}" if records else ""
        verdict += f" There are no checksums{where}, so a changed bit there would not show."
    return verdict


def _names(paths: Iterable[Path], root: Path) -> str:
    names = [p.relative_to(root).as_posix() if root in p.parents else p.name for p in paths]
    return abridged(names, 4)
