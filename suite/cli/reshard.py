"""`sameloss reshard`"""

import argparse
import shlex
from dataclasses import replace

from sameloss.common.errors import UsageError, require, require_choice
from sameloss.common.layout import Layout
from sameloss.common.phase import MAX_STEPS, Convert, Load, Phase, Save, Train
from sameloss.common.recipe import Recipe
from sameloss.common.sizing import fit
from sameloss.common.transformer import parameter_count
from sameloss.suite.backend import FRAMEWORKS
from sameloss.suite.cli import options
from sameloss.suite.cli.run import execute
from sameloss.suite.scenario import Case, Scenario
from sameloss.suite.scenarios.patterns import REFEREED, goes_on

SIZES = ("layers", "hidden", "heads", "vocabulary", "length")
# The referee keeps each step's state, in float64 and with its bounds.
MAX_PARAMETER_STEPS = 200_000_000
MAX_ACTIVATIONS = 50_000_000


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="who saves, as FRAMEWORK:TP_PP_DP, such as torch:2_2_1")
    add("target", metavar="DST", help="who goes on, such as paddle:1_2_1")
    for size in SIZES:
        default = getattr(REFEREED.model, size)
        add(f"--{size}", type=int, metavar="N", help=f"default: {default}, or what fits")
    add("--steps", type=int, default=5, metavar="N", help="in all (default: 5)")
    add("--save-at", type=int, metavar="N", help="default: after half of the steps")
    add("--keep", action="store_true", help="keep the checkpoints under --out even if it passes")
    options.add_execution(parser)


def main(arguments: argparse.Namespace) -> int:
    (giver, first), (taker, second) = _job(arguments.source), _job(arguments.target)
    steps = arguments.steps
    stop = steps // 2 if arguments.save_at is None else arguments.save_at
    require(0 < steps <= MAX_STEPS // 2, f"--steps must be from 1 to {MAX_STEPS // 2}")
    require(0 <= stop < steps, f"--save-at must be from 0 to {steps - 1}, to leave a step to judge")
    recipe = _recipe(arguments, first, second)
    before, after = [Train(stop)] if stop else [], Train(steps - stop)
    saver = Phase(first, recipe, (*before, Save(reshardable=True), after), framework=giver)
    routes = [(Load(),)] * (giver == taker) + [(Convert(), Load())]
    loaders = [Phase(second, recipe, (*route, after), saver, taker) for route in routes]
    name = f"{giver}_{first}_to_{taker}_{second}"
    scenario = Scenario(name, tuple(check for loader in loaders for check in goes_on(loader)))
    given = {
        key: value for key in (*SIZES, "save_at") if (value := vars(arguments)[key]) is not None
    }
    words = [
        f"--{key.replace('_', '-')}={value}" for key, value in {**given, "steps": steps}.items()
    ]
    repeat = shlex.join(["sameloss", "reshard", f"{giver}:{first}", f"{taker}:{second}", *words])
    case = Case(f"reshard.{name}", scenario, repeat=repeat)
    return execute([case], options.settings_from(arguments), keep_all=arguments.keep, asked=True)


def _job(text: str) -> tuple[str, Layout]:
    framework, colon, layout = text.strip().lower().partition(":")
    if not colon:
        raise UsageError(f"{text!r} needs a framework and a layout, as in torch:2_2_1")
    require_choice("the framework", framework, FRAMEWORKS)
    return framework, Layout.parse(layout)


def _recipe(arguments: argparse.Namespace, *layouts: Layout) -> Recipe:
    """Sizes that the user gives stand, even if a layout is then refused. The rest is fitted."""
    given = {size: value for size in SIZES if (value := vars(arguments)[size]) is not None}
    for size, value in given.items():
        require(value > 0, f"--{size} must be 1 or more")
    recipe = fit(REFEREED, *layouts)
    if "heads" in given and "hidden" not in given:
        given["hidden"] = given["heads"] * recipe.model.head_size
    schedule = replace(recipe.schedule, total=max(recipe.schedule.total, 2 * arguments.steps))
    recipe = replace(recipe.with_model(**given), schedule=schedule)
    model = recipe.model
    scores = recipe.data.batch * model.heads * model.length**2 * model.layers
    require(
        max(scores, recipe.data.batch * model.length * model.vocabulary) <= MAX_ACTIVATIONS,
        f"too large for the referee: a step's scores and logits are limited to {MAX_ACTIVATIONS:,}",
    )
    require(
        model.layers <= 10_000 and parameter_count(model) * arguments.steps <= MAX_PARAMETER_STEPS,
        f"too large for the referee: parameters times steps is limited to {MAX_PARAMETER_STEPS:,}",
    )
    return recipe
