"""Works out at which step a resumed run went on, when no probe gives the number."""

from collections import Counter
from collections.abc import Sequence

from sameloss.common.state.distances import relative_distance
from sameloss.common.state.keys import Key, Kind, Role
from sameloss.suite.check.differences import pool
from sameloss.suite.check.probe.log import INPUT, State
from sameloss.suite.check.recording import Ranks, Recording, Step
from sameloss.suite.check.resume import batches, samples, wholes

# Batches and generators can repeat or run ahead. Weights are those of one step only.
VOTES = {Kind.PARAMETERS: 3.0, Kind.OPTIMIZER: 2.0}


def first_step(first: Ranks, runs: Sequence[Recording], earlier: Sequence[Recording]) -> int:
    """Return the step whose start is most like this one's. Each kind of state has a vote.

    `runs` went on past their stops, and the first began on a fresh folder. Lost state looks like
    that of its first step, so that likeness gets no vote.
    """
    start, stop, fresh = runs[0].numbers[0], earlier[-1].numbers[-1], marks(runs[0].first)
    ours = {key: value for key, value in marks(first).items() if fresh.get(key) != value}
    sizes = Counter(key.kind for key in ours)
    after_saves = {save.step + 1 for run in earlier for save in run.saves}
    scores: dict[int, float] = {}
    with_the_batch, with_threads = [], set()
    for run in (*runs, *earlier):
        for number in (each for each in run.numbers if each > start):
            theirs = marks(run.entries[number])
            kinds = [key.kind for key in ours if theirs.get(key) == ours[key]]
            if number > stop + 1 and Kind.PARAMETERS not in kinds:
                continue  # only the weights can show that a run is past its stop
            score = sum(VOTES.get(kind, 1.0) / sizes[kind] for kind in kinds)
            scores[number] = max(round(score, 9), scores.get(number, 0))
            with_the_batch += [number] if Kind.DATA in kinds else []
            with_threads |= {number for entry in run.entries[number].values() if entry.new_threads}
    if not any(scores.values()):
        saved = max(after_saves, default=start)
        return saved if _is_nearer(first, runs, saved) else start
    best = max(
        scores, key=lambda number: (scores[number], number in after_saves, -abs(number - stop - 1))
    )
    # A save in the background may read its tensors some steps after it has noted its place.
    begun = max((number for number in with_the_batch if number <= best), default=best)
    return begun if begun in with_threads else best


def marks(ranks: Ranks) -> State:
    """Describe a step's start. If other layouts may be compared, the marks depend on none."""
    start = Step.of(0, ranks).start
    if not any(entry.shards for entry in ranks.values()):
        # With the last micro-batch's input, since a resume may leave out the first.
        lasts = ((r, entry.micro_batches[-1]) for r, entry in ranks.items() if entry.micro_batches)
        return start | {INPUT._replace(rank=rank): last.get(INPUT, "") for rank, last in lasts}
    found = [Key(Role.BATCH, mark) for mark in batches.marks(ranks)]
    for key, whole in wholes.merged(ranks).items():
        found += [Key(key.role, f"{bag.total:x}", key.slot) for bag in whole.bags]
    return pool(start) | dict.fromkeys(found, "")


def _is_nearer(first: Ranks, runs: Sequence[Recording], saved: int) -> bool:
    """Whether the weights are nearer to the saved ones than to fresh ones, as after a cast."""
    later = next((run.entries[saved] for run in runs if saved in run.entries), {})
    near, far = (
        relative_distance(*samples.values(Role.PARAMETER, (first, ranks)))
        for ranks in (later, runs[0].first)
    )
    return bool(later) and near < far / 2
