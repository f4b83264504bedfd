"""Estimates how long a scenario takes, from its shape alone.

It uses no clock, so that a seed draws the same scenarios on every machine. It need only put
scenarios in a rough order, and a feature that it does not know counts as free.
"""

from sameloss.common.spec.phase import Phase, Train
from sameloss.suite.explore.building import scenario_of
from sameloss.suite.explore.features import Choices

# In units of the time that a rank takes to start.
LAYER, PASS, COMPILING = 0.5, 0.1, 15.0


def cost(choices: Choices) -> float:
    """Estimate the CPU time of the scenario that these valid choices stand for."""
    phases = scenario_of("drawn", choices).phases
    return sum(phase.layout.world * _of_a_rank(phase) for phase in phases)


def _of_a_rank(phase: Phase) -> float:
    layout, recipe = phase.layout, phase.recipe
    steps = sum(action.steps for action in phase.actions if isinstance(action, Train))
    passes = steps * recipe.data.micro_batches(layout.dp)
    layer = LAYER + PASS * passes + (COMPILING if recipe.compile else 0)
    # Each axis that splits a layer's work adds collectives to it.
    splits = sum(size > 1 for axis, size in layout.sizes.items() if axis != "pp")
    return 1 + recipe.model.layers / layout.pp * layer * (1 + splits)
