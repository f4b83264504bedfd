"""The checkpoints that `record` saves: each kind, in the main layouts, shardings and precisions."""

from collections.abc import Iterator
from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Load, Phase, Save, Train
from sameloss.common.spec.recipe import Optimizer, Recipe
from sameloss.common.spec.scenario import Case, Scenario
from sameloss.suite.backend import backend_for
from sameloss.suite.scenarios.patterns import AFTER, BEFORE, REFEREED, goes_on, resumes_exactly
from sameloss.suite.scenarios.sharded import suited

SMALL = REFEREED.with_model(vocabulary=19, hidden=8, heads=2)  # so that a project can commit it


def cases(framework: str) -> Iterator[Case]:
    """Each case saves in its first phase, and proves that this build goes on from there."""
    for name, layout, recipe, save in _kinds(framework):
        first = Phase(layout, recipe, (Train(BEFORE), save, Train(AFTER)), framework=framework)
        checks = goes_on(Phase(layout, recipe, (Load(), Train(AFTER)), first, framework))
        yield Case(f"{framework}_{name}", Scenario(name, checks))
    check = resumes_exactly(Layout(pp=2), SMALL.with_model(dropout=0.1))
    yield Case(f"{framework}_generators", Scenario("generators", (check,)).bound(framework))


def _kinds(framework: str) -> Iterator[tuple[str, Layout, Recipe, Save]]:
    backend, plain = backend_for(framework), Save(reshardable=True)
    yield "one_rank", Layout(), SMALL, plain
    yield "tensor_parallel", Layout(tp=2), SMALL, plain
    yield "pipeline", Layout(pp=2), SMALL, plain
    yield "three_axes", Layout(2, 2, 2), SMALL, plain
    for name, sharding in backend.shardings.items():
        yield name, Layout(dp=sharding.ranks, sharding=name), suited(SMALL, sharding), plain
    yield "experts", Layout(dp=2, ep=2), SMALL.with_model(family="moe"), plain
    yield "momentum", Layout(), replace(SMALL, optimizer=Optimizer("sgd", momentum=0.9)), plain
    yield "background", Layout(pp=2), SMALL, Save(background=True)
    for precision in ("bf16", "fp16"):
        yield precision, Layout(), replace(SMALL, precision=precision), plain
    if framework == "paddle":
        yield "layer_files", Layout(tp=2, pp=2), SMALL, Save()
        yield "auto_parallel", Layout(tp=2, auto=True), SMALL, plain
