"""What a framework's own loader does, unaided, with a damaged checkpoint or an unfinished save.

No trainer, manifest or checksum of ours takes part. Two ranks save a half of the values each, and
one new process loads them all, so that a refusal leaves no peer waiting in a collective.
"""

from collections.abc import Iterator

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Call, Phase
from sameloss.common.spec.recipe import Recipe
from sameloss.common.spec.scenario import Holds, Scenario

TRIALS = "sameloss.suite.worker.loader_trials"
DAMAGES = {"truncated_shard": "truncated", "missing_shard": "missing", "flipped_bit": "flipped"}


def scenarios(name: str, checkpoint: str, layout: Layout) -> Iterator[Scenario]:
    """Yield the cases of format `name`, which `checkpoint`, a `module:object`, saves and loads."""

    def saver(function: str, after: Phase | None = None) -> Phase:
        call = Call(f"{TRIALS}:{function}", (checkpoint,), kills=function == "die_in_a_save")
        return Phase(layout, Recipe(), (call,), after)

    def loads(function: str, after: Phase, *arguments: str) -> tuple[Holds]:
        call = Call(f"{TRIALS}:{function}", (checkpoint, *arguments))
        return (Holds(Phase(Layout(), Recipe(), (call,), after)),)

    whole = saver("save")
    for scenario, how in DAMAGES.items():
        yield Scenario(f"{name}_{scenario}", loads("damage_and_load", whole, how))
    for scenario, before in (("killed_save", None), ("killed_save_over_an_old_one", whole)):
        killed = saver("die_in_a_save", before)
        yield Scenario(f"{name}_{scenario}", loads("load_after_a_kill", killed))
