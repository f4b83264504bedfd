"""The scenario that a set of choices stands for."""

import math
from collections.abc import Iterable
from dataclasses import replace

from sameloss.common.errors import require
from sameloss.common.models.published import BY_TYPE
from sameloss.common.models.tiny_config import EXPERTS
from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Action, Convert, Evaluate, Kill, Load, Phase, Save, Train
from sameloss.common.spec.recipe import Data, Model, Optimizer, Recipe, Schedule
from sameloss.common.spec.scenario import Check, Close, Identical, MatchesReferee, Scenario
from sameloss.common.spec.sizing import fit
from sameloss.suite.backend import FRAMEWORKS, backend_for
from sameloss.suite.explore.features import LAYOUT, THEN, Choices, completed

MAX_RANKS = 8
AFTER = 2  # the steps that follow the save
MOST_STEPS = 6  # the referee of a library's model trains for the whole schedule
MODEL = ("family", "vocabulary", "length", "tied", "lora")
DATA = ("micro_batch", "irregular", "workers", "uneven_labels", "packed")


def scenario_of(name: str, choices: Choices) -> Scenario:
    """Build the scenario of these choices. Raises UsageError if they do not go together."""
    first = completed(choices)
    second = _resumed(first)
    layouts = [_layout(each) for each in (first, second)]
    recipe = _recipe(first, dict(zip(layouts, (first, second), strict=True)))
    before = [Train(first["save_at"])] if first["save_at"] else []
    looks: list[Action] = [Evaluate()] if first["evaluate"] else []

    def phase(*actions: Action) -> Phase:
        return Phase(layouts[0], recipe, actions, framework=first["framework"])

    if not first["resume"]:
        return Scenario(name, (MatchesReferee(phase(*before, Train(AFTER), *looks)),))
    exports = first["resume"] == "huggingface"
    save = Save(reshardable=first["reshardable"], background=first["background"])
    save = Save(huggingface=True) if exports else save
    load: list[Action] = [Convert()] if first["resume"] == "portable" else []
    if first["resume"] in ("weights", "huggingface"):
        saver = whole = phase(*before, save, Evaluate())
        goes_on: list[Action] = [Load(weights_only=True), Evaluate()]
    else:
        saver = whole = phase(*before, *looks, save, Train(AFTER), *looks)
        goes_on = [*load, Load(), Train(AFTER), *looks]
        if first["kill"]:  # in a second save, so the first is the one to go on from
            killed = (Train(1), Kill(first["kill"]), save)
            saver = phase(*before, replace(save, background=False), *killed)
            whole = phase(*before, Train(AFTER), *looks)
        if first["twice"]:
            saver = replace(saver, actions=(*load, Load(), Train(1), save), after=saver)
            goes_on = [*load, Load(), Train(AFTER - 1), *looks]
    later = replace(recipe, trained=second["trained"], recompute=second["recompute"])
    optimizer = replace(recipe.optimizer, implementation=second["implementation"])
    later = replace(later, optimizer=optimizer)
    last = Phase(layouts[1], later, tuple(goes_on), saver, second["framework"])
    return Scenario(name, _checks(last, whole, first))


def _checks(last: Phase, whole: Phase, choices: Choices) -> tuple[Check, ...]:
    same_ranks = (last.layout, last.framework) == (whole.layout, whole.framework)
    is_portable = choices["resume"] in ("portable", "huggingface")
    require(is_portable or last.framework == whole.framework, "that route stays in a framework")
    require(is_portable or same_ranks or choices["reshardable"], "that save stays in its layout")
    checks: list[Check] = []
    if same_ranks and last.recipe == whole.recipe:
        checks.append(Identical(last, whole))
    elif last.recipe.trained == whole.recipe.trained:
        checks.append(Close(last, whole))
    if not choices["dropout"] and not choices["workers"]:
        return tuple(checks) if last.recipe.is_quantized else (*checks, MatchesReferee(last))
    require(choices["resume"] == "native", "only a native checkpoint has generators and loaders")
    return tuple(checks)


def _resumed(first: Choices) -> Choices:
    """The values in the resumed phase. What it cannot keep of the first layout is dropped."""
    second = dict(first)
    if first["other_framework"]:
        (other,) = set(FRAMEWORKS) - {first["framework"]}
        second |= {"framework": other, "schedule": "1f1b", "sharding": None, "auto": False}
        second |= {"implementation": "default"}
    changes = {n.removeprefix(THEN): v for n, v in first.items() if n.startswith(THEN)}
    changes = {name: value for name, value in changes.items() if value is not ...}
    second |= changes
    for name, axis, plain in (
        ("schedule", "pp", "1f1b"),
        ("sharding", "dp", None),
        ("sp", "tp", False),
    ):
        if second[axis] == 1 and name not in changes:
            second[name] = plain
    if "ep" not in changes:
        second["ep"] = math.gcd(second["ep"], second["dp"])
    return second


def _layout(values: Choices) -> Layout:
    layout = Layout(**{name: values[name] for name in LAYOUT})
    require(layout.world <= MAX_RANKS, "too many ranks")
    return layout


def _recipe(values: Choices, layouts: dict[Layout, Choices]) -> Recipe:
    """The recipe, grown until each layout can train it with its schedule and sharding."""
    model = _published(values, layouts) if values["published"] else _model(values)
    batch, parts, one_decay = values["batch"], 1, values["decay_vectors"]
    for layout, own in layouts.items():
        backend = backend_for(own["framework"])
        if layout.pp > 1 and (schedule := backend.schedules.get(layout.schedule)):
            parts = math.lcm(parts, layout.pp * schedule.chunks if schedule.chunks > 1 else 1)
            if schedule.micro_batches_per_stage > 1:
                needed = layout.pp * schedule.micro_batches_per_stage
                batch = max(batch, needed * layout.dp * values["micro_batch"])
        if sharding := backend.shardings.get(layout.sharding or ""):
            one_decay = one_decay or not sharding.decay_groups
    has_momentum = values["optimizer"] == "momentum"
    recipe = Recipe(
        replace(
            model, layers=-(-max(model.layers, *(each.pp for each in layouts)) // parts) * parts
        ),
        Data(3 * batch, batch, **{name: values[name] for name in DATA}),
        Optimizer(
            "sgd" if has_momentum else values["optimizer"],
            momentum=0.9 * has_momentum,
            weight_decay=values["weight_decay"],
            decay_vectors=one_decay,
            implementation=values["implementation"],
            state_bits=values["state_bits"],
        ),
        Schedule(values["rates"], total=MOST_STEPS if model.config else Schedule.total),
        **{name: values[name] for name in ("clip", "precision", "recompute", "seed", "trained")},
        average=values["average"],
        loss_parallel=values["loss_parallel"] and any(each.tp > 1 for each in layouts),
        compile=values["compile"],
        float8=values["float8"],
    )
    return fit(recipe, *layouts)


def _model(values: Choices) -> Model:
    heads = values["heads"] * values["queries_per_key"]
    # Only a large moment gets 8 bits, which takes a hidden size of 64 or more.
    head_size = 16 * math.ceil(4 / heads) if values["state_bits"] == 8 else values["head_size"]
    return Model(
        **{name: values[name] for name in MODEL},
        **{name: values[name] for name in ("experts", "router") if values["family"] == "moe"},
        hidden=heads * head_size,
        layers=values["layers"],
        heads=heads,
        queries_per_key=values["queries_per_key"],
        dropout=0.1 if values["dropout"] else 0.0,
        attention_dropout=values["dropout"] == "attention",
    )


def _published(values: Choices, layouts: Iterable[Layout]) -> Model:
    config = BY_TYPE[values["published"]]
    # The message of a known bug of paddleformers fits any wrong loss, and would hide a new one.
    require(values["framework"] == "torch", "only Transformers' models are drawn")
    require(not values["dropout"], "a library's model has no dropout")
    require(config.keys() & EXPERTS or all(each.ep == 1 for each in layouts), "it has no experts")
    return replace(Model.from_config(config), layers=values["layers"])
