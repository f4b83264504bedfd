"""Merges several runs, such as the shards of a CI job, into one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from sameloss.suite.results import RED, Result, Run

WORST_FIRST = (*RED, "known", "fixed", "pass", "skip")
# For these keys of the environment, a value is already a list of what the cases used.
LISTS = ("device", "transport")


def merge(parts: Sequence[Run]) -> Run:
    results = by_id(result for part in parts for result in part.results)
    unfinished = dict.fromkeys(case for part in parts for case in part.unfinished)
    merged = Run(
        _environment(parts),
        list(results.values()),
        unfinished=[case for case in unfinished if case not in results],
        seconds=round(sum(part.seconds for part in parts), 2),
        work_seconds=round(sum(part.work_seconds for part in parts), 2),
        merged_shards=_shards(parts),
        selection=list(dict.fromkeys(case for part in parts for case in part.selection)),
    )
    if not merged.incomplete:  # the numbers add up, but the parts may be of different selections
        merged.unfinished = [case for case in merged.selection if case not in results]
    return merged


def by_id(results: Iterable[Result]) -> dict[str, Result]:
    """Index results by case. A repeated case keeps its worst result: a retry hides no failure."""
    found: dict[str, list[Result]] = {}
    for result in results:
        found.setdefault(result.id, []).append(result)
    return {case: _worst(every) for case, every in found.items()}


def _worst(results: list[Result]) -> Result:
    worst = min(results, key=lambda result: WORST_FIRST.index(result.status))
    statuses = [result.status for result in results]
    if len(set(statuses)) == 1:
        return worst
    note = f"Its results differ between the parts: {', '.join(statuses)}."
    return replace(worst, notes=(*worst.notes, note))


def _shards(parts: Sequence[Run]) -> list[tuple[int, int]]:
    """List the shards. One counts twice only if it has other cases, from another selection."""
    shards: list[tuple[int, int]] = []
    seen: set[str] = set()
    for part in sorted(parts, key=lambda part: -len(part.merged_shards)):
        cases = {*(result.id for result in part.results), *part.unfinished}
        own = [part.shard] if part.shard else part.merged_shards
        repeated = bool(cases & seen) or not cases
        shards += [shard for shard in own if not (repeated and shard in shards)]
        if own:
            seen |= cases
    return sorted(shards)


def _environment(parts: Sequence[Run]) -> dict[str, str]:
    """Merge the environments. Where the parts differ, every value is shown."""
    merged = {}
    for key in dict.fromkeys(key for part in parts for key in part.environment):
        separator = ", " if key in LISTS else " | "
        values = {
            value
            for part in parts
            if key in part.environment
            for value in part.environment[key].split(separator)
        }
        merged[key] = separator.join(sorted(values - {"none"} or values))
    return merged
