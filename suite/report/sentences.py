"""What the terminal, the page and the Markdown summary all say about a run."""

from collections import Counter
from collections.abc import Iterable

from sameloss.common.wording import abridged
from sameloss.suite.report.text import counted
from sameloss.suite.results import Result, Run

MAX_SHARDS_NAMED = 10


def headline(run: Run) -> str:
    failed, total = sum(result.red for result in run.results), len(run.results)
    if failed:
        return "The case failed" if total == 1 else f"{failed:,} of {total:,} cases failed"
    if run.incomplete:
        return "The run is incomplete"
    if run.exit_status:
        return "No verdict"
    if known := run.counts["known"]:
        return f"Same loss, but for {counted(known, 'known failure')}"
    return "Same loss"


def absences(run: Run) -> list[str]:
    """Why the run is incomplete, if it is."""
    lines = []
    if run.unfinished:
        lines.append(f"Interrupted: {counted(len(run.unfinished), 'case')} did not finish")
    if missing := [f"{index}/{count}" for index, count in run.missing_shards]:
        shards = "shards" if missing[1:] else "shard"
        lines.append(f"Missing {shards}: {abridged(missing, MAX_SHARDS_NAMED, ', and')}")
    return lines


def remarks(run: Run) -> list[str]:
    """Where the cases ran, how much room the bounds left, and what "passed" includes."""
    ran = _ran(run)
    lines = [
        _ran_on(device, (result.transport for result in ran if result.device == device))
        for device in sorted({result.device for result in ran})
    ]
    if weighed := [(r.closest, r.id) for r in ran if r.closest and r.status == "pass"]:
        closest, case = max(weighed, key=lambda pair: pair[0].ratio)
        lines.append(
            f"Nearest to a bound: gap {closest.gap:.2g}, bound {closest.bound:.2g} "
            f"({closest.key}, step {closest.step}, {case})"
        )
    if known := run.counts["known"]:
        lines.append(f"Counted as passed: {counted(known, 'known failure')}")
    if fixed := run.counts["fixed"]:
        lines.append(f"Fixed: {counted(fixed, 'case')} passed although listed as known to fail")
    return lines


def workarounds(run: Run) -> Counter[str]:
    """Count the cases that used each workaround, which is named by its known failure."""
    return Counter(name for result in _ran(run) for name in result.workarounds)


def unproven(run: Run) -> Counter[str]:
    """Count the cases that left each part of a framework unproven."""
    return Counter(part for result in _ran(run) for part in result.unproven)


def caveats(run: Run) -> list[str]:
    """Sum up the workarounds and the unproven parts, in one line each. The page lists them."""
    lines = []
    if bugs := len(workarounds(run)):
        cases = counted(sum(bool(result.workarounds) for result in _ran(run)), "case")
        lines.append(f"Worked around: {counted(bugs, 'framework bug')} in {cases} (see the report)")
    if parts := len(unproven(run)):
        cases = counted(sum(bool(result.unproven) for result in _ran(run)), "case")
        lines.append(f"Not proven: {counted(parts, 'framework part')} in {cases} (see the report)")
    return lines


def _ran(run: Run) -> list[Result]:
    return [result for result in run.results if result.device and result.status != "skip"]


def _ran_on(device: str, transports: Iterable[str]) -> str:
    counts = Counter(frozenset(filter(None, each.split(", "))) for each in transports)
    start = f"{counted(counts.total(), 'case')} ran on {device.upper()}"

    def over(used: frozenset[str]) -> str:
        if len(used) == 2 and {each for each in counts if len(each) == 1} == {
            frozenset([name]) for name in used
        }:
            return "over both"
        return f"over {' and '.join(sorted(used))}" if used else "with no transport recorded"

    kinds = sorted(counts, key=lambda used: (not used, len(used), sorted(used)))
    if len(kinds) == 1:
        return f"{start} {over(kinds[0])}" if kinds[0] else start
    return f"{start}: {', '.join(f'{counts[used]} {over(used)}' for used in kinds)}"
