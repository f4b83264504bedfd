"""Works out at which step a resumed run went on, when no probe gives the number."""

import math
from collections import Counter
from collections.abc import Sequence

from sameloss.common.state.keys import Kind
from sameloss.suite.check.probe.log import INPUT, State
from sameloss.suite.check.recording import Ranks, Recording, Step
from sameloss.suite.check.repeatability import NOISE_LIMIT

# Batches and generators can repeat or run ahead. Weights are those of one step only.
VOTES = {Kind.PARAMETERS: 3.0, Kind.OPTIMIZER: 2.0}


def first_step(first: Ranks, reference: Recording, earlier: Sequence[Recording]) -> int:
    """Return the step whose start is most like this one's. Each kind of state has a vote.

    Lost state looks like that of the very first step, so that likeness gets no vote.
    """
    loss, fresh = Step.of(0, first).loss, _start(reference.first)
    start, stop = reference.numbers[0], earlier[-1].numbers[-1]
    ours = {key: value for key, value in _start(first).items() if fresh.get(key) != value}
    sizes = Counter(key.kind for key in ours)
    is_fresh = math.isclose(loss, reference.steps[0].loss, rel_tol=NOISE_LIMIT)
    after_saves = {save.step + 1 for run in earlier for save in run.saves}

    scores: dict[int, float] = {}
    for run in (reference, *earlier):
        for step in (each for each in run.steps if start < each.number <= stop + 1):
            theirs = _start(run.entries[step.number])
            kinds = (key.kind for key in ours if theirs.get(key) == ours[key])
            score = sum(VOTES.get(kind, 1.0) / sizes[kind] for kind in kinds)
            if not is_fresh and math.isclose(loss, step.loss, rel_tol=NOISE_LIMIT):
                score += 1 - abs(loss - step.loss) / (abs(loss) or 1)
            scores[step.number] = max(round(score, 9), scores.get(step.number, 0))
    if any(scores.values()):
        return max(scores, key=lambda number: (scores[number], number in after_saves, number))
    return start if is_fresh else max(after_saves, default=start)


def _start(ranks: Ranks) -> State:
    """With the last micro-batch's input, since a resume may leave out the first."""
    lasts = (
        (rank, entry.micro_batches[-1]) for rank, entry in ranks.items() if entry.micro_batches
    )
    return Step.of(0, ranks).start | {INPUT._replace(rank=r): s.get(INPUT, "") for r, s in lasts}
