"""Kills in the middle of a save, damaged files and a full disk.

The first phase saves at step 2, and something goes wrong at its save of step 4. The second must
reach the uninterrupted run's losses from the last whole checkpoint. Finding that one is the work of
our own store; `loaders` tries the frameworks' loaders without it.
"""

from sameloss.common.spec.phase import Action, Damage, FillDisk, Kill, Load, Phase, Save, Train
from sameloss.common.spec.scenario import Check, Identical, ResumesFrom, Scenario
from sameloss.suite.scenarios.patterns import DEMANDING
from sameloss.suite.scenarios.resume import STEPS, TWO_STAGES, uninterrupted


def _phase(*actions: Action, after: Phase | None = None) -> Phase:
    return Phase(TWO_STAGES, DEMANDING, actions, after)


def _troubled(*trouble: Action) -> Phase:
    return _phase(Train(2), Save(), Train(2), *trouble)


def _recovers(before: Phase, step: int, *damage: Damage, named: str = "") -> tuple[Check, ...]:
    last = _phase(*damage, Load(), Train(STEPS - step), after=before)
    return ResumesFrom(last, step, named), Identical(last, uninterrupted())


def _refuses(*actions: Action, named: str) -> tuple[Check, ...]:
    return (ResumesFrom(_phase(*actions, Train(1), after=_SAVED_TWICE), None, named),)


_SAVED_TWICE = _troubled(Save())
_BACKGROUND = (Save(background=True), Train(1))
_DAMAGES = {
    "truncated_shard": ("truncated", "is truncated"),
    "missing_shard": ("missing", "is missing"),
    "flipped_bit": ("flipped", "fails its checksum"),
    "missing_manifest": ("no_manifest", "manifest.json is missing"),
}

SCENARIOS = (
    *(
        Scenario(f"killed_before_{at}", _recovers(_troubled(Kill(at), Save()), 2))
        for at in ("shards", "manifest", "rename", "latest")
    ),
    Scenario("killed_while_pruning", _recovers(_troubled(Kill("prune"), Save(keep=1)), 4)),
    # The next step runs while the files are written, and must not get into them.
    Scenario("background_save", _recovers(_troubled(*_BACKGROUND), 4)),
    Scenario(
        "background_killed_while_writing", _recovers(_troubled(Save(background=True), Kill()), 2)
    ),
    *(
        Scenario(f"background_killed_before_{at}", _recovers(_troubled(Kill(at), *_BACKGROUND), 2))
        for at in ("manifest", "rename", "latest")
    ),
    *(
        Scenario(name, _recovers(_SAVED_TWICE, 2, Damage(how), named=named))
        for name, (how, named) in _DAMAGES.items()
    ),
    Scenario(
        "dangling_latest", _recovers(_SAVED_TWICE, 4, Damage("dangling_latest"), named="not there")
    ),
    Scenario(
        "all_damaged",
        _refuses(Damage("flipped"), Damage("truncated", "step-2"), Load(), named="is truncated"),
    ),
    Scenario(
        "named_one_damaged", _refuses(Damage("flipped"), Load("step-4"), named="its checksum")
    ),
    Scenario("full_disk", _recovers(_troubled(FillDisk(), Save(keep=1)), 2)),
    # The damaged checkpoint of step 4 must not count as one of the two that are kept.
    Scenario(
        "keeping_two_spares_the_whole_one",
        _recovers(
            _troubled(Save(), Damage("flipped"), Train(1), Save(keep=2)),
            2,
            Damage("truncated"),
            named="is truncated",
        ),
    ),
)
