"""Small reproductions that use a framework alone, without our trainers. See docs/findings.md."""

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Call, Phase
from sameloss.common.spec.recipe import Recipe
from sameloss.common.spec.scenario import Holds, Scenario


def reproduction(
    module: str, function: str, layout: Layout | None = None, needs: tuple[str, ...] = ()
) -> Scenario:
    call = Call(f"{module}:{function}", needs=needs)
    return Scenario(function, (Holds(Phase(layout or Layout(), Recipe(), (call,))),))


def expect(what: str, got: object, right: object) -> None:
    """Require equal values. Unlike `assert`, this shows both and works under `python -O`.

    Reproductions round a float to four places: their figures are of order 1 and come from a few
    fp32 operations, and each fault changes the first or second digit.
    """
    if got != right:
        raise AssertionError(f"{what}: {got}, expected {right}.")
