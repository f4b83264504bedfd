"""What `sameloss inspect` prints: the summary first, and then the lists."""

from collections.abc import Iterable
from pathlib import Path

from sameloss.common.checkpoint.inspection.difference import describe
from sameloss.common.checkpoint.inspection.findings import Findings
from sameloss.suite.report.checkpoint_text import say, say_rows
from sameloss.suite.report.text import counted

IN_JSON = ", which --json lists"
SHORT = 12  # rows, in the lists that matter less


def say_run(path: Path, listed: list[Findings], latest: Path | None) -> None:
    whole = sum(not each.status for each in listed)
    say(f"{path}: {counted(len(listed), 'checkpoint')}, of which {whole} whole")
    rows = []
    for each in listed:
        parts = [("whole", "has NaN", "DAMAGED or unfinished")[each.status]]
        if each.summary and each.summary.step is not None:
            parts.append(f"step {each.summary.step}")
        if each.summary and (lacks := [k for k, names in each.summary.kinds.items() if not names]):
            parts.append(f"no {', '.join(lacks)}")
        if nan := next((name for name, health in each.health.items() if health.nan), None):
            parts.append(f"first in {nan}, in {_names(each.health[nan].files, each.path)}")
        parts += ["latest"] * (each.path == latest)
        rows.append(("." if each.path == path else each.path.name, "; ".join(parts)))
    say_rows(rows, len(rows))
    if any(each.unchecked for each in listed):
        say("Some of their files have no checksums. Inspect one checkpoint to see which.")


def say_checkpoint(found: Findings) -> None:
    if not (found.checkpoint and found.summary):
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
    say(f"State: {', '.join(has) or 'none'}." + f" Not found: {', '.join(lacks)}." * bool(lacks))
    say(f"Integrity: {_integrity(found)}")
    if checkpoint.others and not manifest:
        say(f"Not read: {_names(checkpoint.others.values(), checkpoint.path)}.")
    for note in contents.notes:
        say(note)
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
    assert found.checkpoint
    if found.damage:
        return f"DAMAGED, in {counted(len(found.damage), 'place')}."
    nan = sum(bool(each.nan) for each in found.health.values())
    verdict = f"whole, but with NaN in {counted(nan, 'tensor')}." if nan else "whole."
    if verified := found.checkpoint.verified:
        return f"{verdict} All {verified} files match their checksums."
    if records := found.checkpoint.contents.records:
        verdict += f" All {len(records):,} checksums match."
    if unchecked := found.unchecked:
        where = f" in {_names(unchecked, found.path)}" * bool(records)
        verdict += f" There are no checksums{where}, so a changed bit there would not show."
    return verdict


def _names(paths: Iterable[Path], root: Path) -> str:
    names = [p.relative_to(root).as_posix() if root in p.parents else p.name for p in paths]
    return ", ".join(names[:4]) + f" and {len(names) - 4:,} more" * (len(names) > 4)
