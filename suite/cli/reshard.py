"""`sameloss reshard` saves in one framework and layout, and resumes in another."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from sameloss.common.errors import UsageError, require, require_choice
from sameloss.common.models import FAMILIES, parameter_count
from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import MAX_STEPS, Convert, Load, Phase, Save, Train
from sameloss.common.spec.recipe import MAX_LAYERS, Recipe
from sameloss.common.spec.scenario import Case, Scenario
from sameloss.common.spec.sizing import fit
from sameloss.suite.backend import FRAMEWORKS
from sameloss.suite.cli import model_configs, options, reshard_model
from sameloss.suite.cli.run import execute
from sameloss.suite.launch import memory
from sameloss.suite.report.shell import command_line
from sameloss.suite.scenarios import models
from sameloss.suite.scenarios.patterns import REFEREED, goes_on
from sameloss.suite.settings import Settings

SIZES = ("layers", "hidden", "heads", "vocabulary", "length")
MAX_SIZE = 1_000_000
# The referee runs in NumPy on one core, so these limits apply however much memory there is.
MAX_PARAMETER_STEPS = 200_000_000
MAX_ACTIVATIONS = 50_000_000


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="who saves, as FRAMEWORK:LAYOUT, such as torch:1_2_2_ep2")
    add("target", metavar="DST", help="who goes on, such as paddle:1_2_1")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--model",
        metavar="CONFIG",
        help="a library's own model, made tiny: a config.json, its folder, or a name on the hub",
    )
    which.add_argument(
        "--family",
        type=str.lower,
        choices=FAMILIES,
        help="default: gpt, or moe for a layout with _ep",
    )
    for size in SIZES:
        default = getattr(REFEREED.model, size)
        add(f"--{size}", type=int, metavar="N", help=f"default: {default}, or what fits")
    add("--steps", type=int, default=5, metavar="N", help="in all (default: 5)")
    add("--save-at", type=int, metavar="N", help="default: after half of the steps")
    add("--keep", action="store_true", help="keep the checkpoints under --out even if it passes")
    options.add_execution(parser)


def main(arguments: argparse.Namespace) -> int:
    (giver, first), (taker, second) = _endpoint(arguments.source), _endpoint(arguments.target)
    steps = arguments.steps
    stop = steps // 2 if arguments.save_at is None else arguments.save_at
    require(0 < steps <= MAX_STEPS // 2, f"--steps must be from 1 to {MAX_STEPS // 2}")
    require(0 <= stop < steps, f"--save-at must be from 0 to {steps - 1}, to leave a step to judge")
    settings = options.settings_from(arguments)
    recipe = _recipe(arguments, settings, first, second)
    save, routes = Save(reshardable=True), [(Load(),), (Convert(), Load())]
    if recipe.model.config:  # by the libraries' own routes alone
        routes = routes[:1]
        if giver != taker:
            recipe, save = models.for_export(recipe), Save(huggingface=True)
    elif giver != taker:
        routes = routes[1:]
    before, after = [Train(stop)] if stop else [], Train(steps - stop)
    saver = Phase(first, recipe, (*before, save, after), framework=giver)
    loaders = [Phase(second, recipe, (*route, after), saver, taker) for route in routes]
    _require_room([saver, *loaders], steps)
    name = f"{giver}_{first}_to_{taker}_{second}"
    scenario = Scenario(name, tuple(check for loader in loaders for check in goes_on(loader)))
    given = {
        key: value
        for key in ("model", "family", *SIZES, "save_at")
        if (value := vars(arguments)[key]) is not None
    }
    words = [
        f"--{key.replace('_', '-')}={value}" for key, value in {**given, "steps": steps}.items()
    ]
    repeat = command_line(["sameloss", "reshard", f"{giver}:{first}", f"{taker}:{second}", *words])
    case = Case(f"reshard.{name}", scenario, repeat=repeat, family="reshard")
    if recipe.model.config:
        return reshard_model.execute(case, settings, arguments.keep)
    return execute([case], settings, keep_all=arguments.keep, asked=True)


def _endpoint(text: str) -> tuple[str, Layout]:
    """Parse SRC or DST, such as `torch:2_2_1`, into a framework and a layout."""
    framework, colon, layout = text.strip().lower().partition(":")
    if not colon:
        raise UsageError(f"{text!r} needs a framework and a layout, as in torch:2_2_1")
    require_choice("the framework", framework, FRAMEWORKS)
    return framework, Layout.parse(layout)


def _recipe(arguments: argparse.Namespace, settings: Settings, *layouts: Layout) -> Recipe:
    """Fit the recipe to the layouts. The user's sizes are kept, even if a layout refuses them."""
    given = {size: value for size in SIZES if (value := vars(arguments)[size]) is not None}
    for size, value in given.items():
        most = MAX_LAYERS if size == "layers" else MAX_SIZE
        require(value > 0, f"--{size} must be 1 or more")
        require(value <= most, f"--{size} is too large: it is limited to {most:,}")
    if arguments.model is not None:
        recipe = models.recipe_for(model_configs.read(arguments.model, settings), arguments.steps)
    else:
        family = arguments.family or ("moe" if any(each.ep > 1 for each in layouts) else "gpt")
        total = max(REFEREED.schedule.total, 2 * arguments.steps)
        schedule = replace(REFEREED.schedule, total=total)
        recipe = replace(REFEREED.with_model(family=family), schedule=schedule)
    recipe = fit(recipe, *layouts)
    if "heads" in given and "hidden" not in given:
        given["hidden"] = given["heads"] * recipe.model.head_size
    return recipe.with_model(**given)


def _require_room(phases: list[Phase], steps: int) -> None:
    need, free = _bytes_needed(phases, steps), memory.free()
    require(
        need <= free,
        f"too large: it needs about {need / 2**30:,.2f} GiB of memory, and {free / 2**30:,.2f} GiB "
        "is free. Choose smaller sizes or fewer --steps",
    )
    recipe = phases[0].recipe
    require(
        max(_activations(recipe)) <= MAX_ACTIVATIONS,
        f"too large for the referee: a step's scores and logits are limited to {MAX_ACTIVATIONS:,}",
    )
    require(
        _parameters(recipe) * steps <= MAX_PARAMETER_STEPS,
        f"too large for the referee: parameters times steps is limited to {MAX_PARAMETER_STEPS:,}",
    )


def _bytes_needed(phases: list[Phase], steps: int) -> int:
    """Estimate the memory of all processes. The factors come from measured peaks, rounded up."""
    recipe = phases[0].recipe
    model, (scores, logits) = recipe.model, _activations(recipe)
    frameworks, ranks = {p.framework for p in phases}, max(p.layout.world for p in phases)
    processes = (100 + 300 * len(frameworks) + 60 * ranks) << 20
    # The referee keeps each step's state in float64, with its bounds. Each replica records its own.
    recorded = 45 * sum(phase.layout.dp * phase.layout.cp for phase in phases)
    in_files = recorded + 50 if memory.is_in_memory(Path(tempfile.gettempdir()).resolve()) else 0
    states = _parameters(recipe) * (60 + 42 * steps + recorded + in_files)
    features = recipe.data.batch * model.length * model.hidden * model.layers
    features += features * model.experts // 4 * recipe.has_experts
    one_step = 50 * (scores + logits) + 300 * features
    return processes + states + one_step + 40_000 * model.layers * steps


def _parameters(recipe: Recipe) -> int:
    """How many parameters the model has. A library's has about as many as ours of its sizes."""
    model = recipe.model
    return parameter_count(replace(model, family="qwen2", config=None) if model.config else model)


def _activations(recipe: Recipe) -> tuple[int, int]:
    """How many attention scores and logits a step has."""
    model, tokens = recipe.model, recipe.data.batch * recipe.model.length
    return tokens * model.length * model.heads * model.layers, tokens * model.vocabulary
