"""`sameloss reshard --model` moves a library's own model, and finds the layout that spoils it."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import replace

from sameloss.common.errors import UsageError
from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Phase, Train
from sameloss.common.spec.scenario import Case, MatchesReferee, Scenario
from sameloss.suite.backend.libraries import CHANGES
from sameloss.suite.cli.execution import execute_cases
from sameloss.suite.cli.run import repeated_options
from sameloss.suite.report.terminal import Terminal
from sameloss.suite.results import Result, Run
from sameloss.suite.run.runner import Runner
from sameloss.suite.settings import Settings

Place = tuple[str, Layout]  # a framework and a layout


def execute(move: Case, settings: Settings, keep_all: bool) -> int:
    """Run the move, and also train from the start in each of its layouts and their parts."""
    move = replace(move, repeat=move.repeat + repeated_options(settings))
    publisher, saver, loader = move.scenario.bound(seed=settings.seed).phases
    steps = Train(sum(each.steps for each in saver.actions if isinstance(each, Train)))
    starts: dict[Place, Case] = {}
    for phase in (saver, loader):
        for layout in _parts(phase.layout):
            alone = Phase(layout, saver.recipe, (steps,), framework=phase.framework)
            checked = MatchesReferee(saver if alone.label == saver.label else alone)
            scenario = Scenario(f"{phase.framework}_{layout}", (checked,))
            case = replace(move, id=f"reshard.{scenario.name}", scenario=scenario)
            starts[str(phase.framework), layout] = case
    cases = [*starts.values(), move]
    run = Run({}, unfinished=[case.id for case in cases])

    def work(runner: Runner, terminal: Terminal) -> None:
        for case in cases:
            if isinstance(refusal := runner.place(case), Result):
                raise UsageError(refusal.message)
        published = runner.ahead(publisher)
        if published.outcome.status != "done":
            raise UsageError(published.outcome.message)
        terminal.say(f"Changed in this {saver.recipe.model.family}, to make it tiny:")
        terminal.say(textwrap.indent(published.history.facts[CHANGES] or "nothing", "  "), "dim")
        for case in cases:
            runner.start(case)
        for result in map(runner.result, cases):
            if result.status == "skip":
                raise UsageError(result.message)
            run.results.append(result)
            terminal.show(result)

    def sum_up(terminal: Terminal, run: Run) -> None:
        failed = {result.id for result in run.results if result.red}
        wrong = {place: case for place, case in starts.items() if case.id in failed}
        causes = {wrong[place].id for place in origins(wrong)} or failed
        terminal.sum_up(run, duplicates=failed - causes)
        if used := sorted({name for result in run.results for name in result.workarounds}):
            terminal.say(f"Your own training may need these workarounds too: {', '.join(used)}.")
        if failed and not run.unfinished:
            terminal.say(conclusion(starts, wrong), "bold")

    return execute_cases(run, settings, cases, work, sum_up, keep_all, all_frameworks=True)


def _parts(layout: Layout) -> Iterator[Layout]:
    """One process, each of the layout's axes alone, and then all of them."""
    alone = (Layout(tp=layout.tp), Layout(pp=layout.pp), replace(layout, tp=1, pp=1, sp=False))
    yield from dict.fromkeys((Layout(), *alone, layout))


def origins(wrong: Mapping[Place, object]) -> list[Place]:
    """The places where the model goes wrong, although it is right in each of their parts."""
    return [
        (framework, layout)
        for framework, layout in wrong
        if not any((framework, part) in wrong for part in _parts(layout) if part != layout)
    ]


def conclusion(tried: Mapping[Place, object], wrong: Mapping[Place, object]) -> str:
    def named(places: list[Place]) -> str:
        return ", ".join(f"{framework}:{layout}" for framework, layout in places)

    if not wrong:
        return "The model is right in each layout, so the fault arises in saving or loading."
    right = [place for place in tried if place not in wrong]
    fault = f"The fault arises in {named(origins(wrong))}."
    return f"{fault} The model is right in {named(right)}." if right else fault
