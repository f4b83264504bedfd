"""Works out at which step a resumed run went on, when no probe gives the number."""

import math
from collections import Counter
from collections.abc import Sequence

from sameloss.common.recording.state import kind_of
from sameloss.suite.check.compare.tolerance import NOISE_LIMIT
from sameloss.suite.check.probe.state_keys import INPUT, at_rank
from sameloss.suite.check.recording import Ranks, Recording, State, merged, start_of

# Batches and generators can repeat or run ahead. Weights are those of one step only.
WEIGHTS = {"parameters": 3.0, "optimizer": 2.0}


def place(first: Ranks, reference: Recording, earlier: Sequence[Recording]) -> int:
    """Return the step whose start is most like this one's. Each kind of state has a vote.

    Lost state looks like that of the very first step, so that likeness gets no vote.
    """
    ours, loss = _marks(first), merged(0, first).loss
    start, stop = reference.numbers[0], earlier[-1].numbers[-1]
    fresh = _marks(reference.first)
    telling = {key: value for key, value in ours.items() if fresh.get(key) != value}
    sizes = Counter(map(kind_of, telling))
    is_fresh = math.isclose(loss, reference.steps[0].loss, rel_tol=NOISE_LIMIT)
    after_saves = [save.step + 1 for run in earlier for save in run.saves]

    scores: dict[int, float] = {}
    for run in (reference, *earlier):
        for step in run.steps:
            if start < step.number <= stop + 1:
                theirs = _marks(run.entries[step.number])
                kinds = (kind_of(key) for key in telling if theirs.get(key) == telling[key])
                score = sum(WEIGHTS.get(kind, 1.0) / sizes[kind] for kind in kinds)
                if not is_fresh and math.isclose(loss, step.loss, rel_tol=NOISE_LIMIT):
                    score += 1 - abs(loss - step.loss) / (abs(loss) or 1)
                scores[step.number] = max(round(score, 9), scores.get(step.number, 0))
    if any(scores.values()):
        return max(scores, key=lambda number: (scores[number], number in after_saves, number))
    return start if is_fresh else max(after_saves, default=start)


def _marks(ranks: Ranks) -> State:
    """With the last micro-batch's input, since a resume may leave out the first."""
    last = {
        at_rank(INPUT, rank): entry.micro_batches[-1].get(INPUT, "")
        for rank, entry in ranks.items()
        if entry.micro_batches
    }
    return start_of(ranks) | last
