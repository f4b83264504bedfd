"""Names the mistake behind a wrong loss, if the referee gets the same loss by making it."""

from collections.abc import Callable, Iterator, Mapping

from sameloss.common.assertions import within
from sameloss.common.data import Sampler
from sameloss.common.recording import state
from sameloss.common.recording.history import History, Pass, Step
from sameloss.common.referee.bounds import Referee
from sameloss.common.referee.mistakes import mistaken_losses
from sameloss.common.spec.phase import Phase
from sameloss.common.state.distances import MULTIPLE


def likely_cause(
    last: Phase, histories: Mapping[Phase, History], referee_of: Callable[[Phase], Referee]
) -> list[str]:
    """Explain the first wrong loss on the way to `last`. Later ones come from wrong weights."""
    for phase in last.chain:
        model, data = phase.recipe.model, phase.recipe.data
        if model.dropout or data.workers or not (data.uneven_labels or data.packed):
            continue
        referee = referee_of(phase)
        for step in histories[phase].steps:
            right, bound = map(float, referee.truth(step.number).loss)
            if not within(step.loss, right, bound):
                # Where the bound is wide, as in bf16, a loss could be within it by chance.
                bound = min(bound, abs(step.loss - right) / MULTIPLE)
                return list(_explained(phase, histories[phase], step, referee, bound))
    return []


def _explained(
    phase: Phase, history: History, step: Step, referee: Referee, bound: float
) -> Iterator[str]:
    before, sampler = referee.state(step.number - 1), Sampler(phase.recipe)
    weights = {name: before[state.parameter_key(name)].value for name in phase.recipe.parameters}
    sampler.seek(int(before[state.CONSUMED].value))
    routes = history.routes.get(Pass(step.number), {})
    losses = mistaken_losses(phase.recipe, phase.layout, weights, sampler.next_batch(), routes)
    fitting = dict.fromkeys(each.mistakes for each in losses if within(step.loss, each.loss, bound))
    # A further mistake that changes nothing here has no evidence.
    fewest = [each for each in fitting if not any(set(other) < set(each) for other in fitting)]
    if fewest:
        cause = ", or ".join(" and ".join(each) for each in fewest)
        yield f"Likely cause: {cause}. With that, the referee gets this loss at step {step.number}."
