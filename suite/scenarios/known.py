"""Cases that run one stand-alone script of `repros/` each. See docs/findings.md."""

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Call, Phase
from sameloss.common.spec.recipe import Recipe
from sameloss.common.spec.scenario import Holds, Scenario

RUN = "sameloss.suite.worker.reproductions:run"


def reproduction(
    package: str,
    name: str,
    layout: Layout | None = None,
    needs: tuple[str, ...] = (),
    first: tuple[Call, ...] = (),
    unaided: bool = False,
) -> Scenario:
    """Run the script `name` of `package` in each rank, after the calls `first`."""
    script = Call(RUN, (package, name), needs, unaided=unaided)
    return Scenario(name, (Holds(Phase(layout or Layout(), Recipe(), (*first, script))),))


def expect(what: str, got: object, right: object) -> None:
    """Require equal values. Unlike `assert`, this shows both and works under `python -O`."""
    if got != right:
        raise AssertionError(f"{what}: {got}, expected {right}.")
