"""`sameloss selftest` plants faults, and shows that the cases catch each one."""

import argparse
import textwrap
from collections import Counter

from sameloss.common.errors import require
from sameloss.common.spec.scenario import TIERS
from sameloss.suite.backend import FRAMEWORKS
from sameloss.suite.cli import options
from sameloss.suite.cli.execution import execute_cases
from sameloss.suite.report import case_folders
from sameloss.suite.report.terminal import Terminal
from sameloss.suite.results import Run
from sameloss.suite.run.runner import FAILED_SKIP, Runner
from sameloss.suite.selftest.trials import Trial, trials, upstream_catches
from sameloss.suite.settings import word

UPSTREAM = {True: "catches it too", False: "misses it", None: "did not run to its end"}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-k", dest="patterns", action="append", metavar="TEXT", help="only faults or kinds so named"
    )
    add("--tier", type=word, choices=TIERS, help="quick plants one fault of each kind")
    add("--framework", type=word, choices=FRAMEWORKS)
    options.add_execution(parser)


def main(arguments: argparse.Namespace) -> int:
    settings = options.settings_from(arguments)
    chosen = [
        trial
        for trial in trials(settings.tier)
        if any(text in f"{trial.id} {trial.kind}" for text in arguments.patterns or [""])
        and (not settings.framework or trial.control.frameworks == [settings.framework])
    ]
    require(chosen, "no fault matches")
    controls = {trial.control.id: trial.control for trial in chosen}
    run = Run({}, unfinished=[*controls, *(trial.id for trial in chosen)])
    tally: Counter[str] = Counter()

    def work(runner: Runner, terminal: Terminal) -> None:
        terminal.say("Clean controls:")
        for result in runner.run(controls.values()):
            run.results.append(result)
            terminal.show(result)
        _plant_all(chosen, runner, terminal, run, tally)

    def sum_up(terminal: Terminal, run: Run) -> None:
        clean = [each for each in run.results if each.id in controls and each.status != "skip"]
        clean = [each for each in clean if not each.message.startswith(FAILED_SKIP)]
        for result in clean:
            if result.red:
                terminal.say(f"\nFALSE ALARM {result.id}\n{result.explanation}", "red")
        terminal.say(
            f"\nCaught: {tally['caught']} of {tally['planted']} faults "
            f"(an upstream-style test: {tally['upstream']})\n"
            f"Named the lost state: {tally['named']} of {tally['losing']}\n"
            f"False alarms: {sum(result.red for result in clean)} in {len(clean)} clean controls"
        )

    upstream_ids = [trial.upstream().id for trial in chosen]
    return execute_cases(
        run, settings, list(controls.values()), work, sum_up, unlisted=upstream_ids
    )


def _plant_all(
    chosen: list[Trial], runner: Runner, terminal: Terminal, run: Run, tally: Counter[str]
) -> None:
    controls, started = {result.id: result for result in run.results}, []
    for trial in chosen:
        control = controls[trial.control.id]
        if not (reason := trial.obstacle(control)):
            started.append((trial, trial.planted(control.seconds), trial.upstream()))
            for case in started[-1][1:]:
                runner.start(case)
        else:
            run.results.append(trial.skipped(reason))
            terminal.show(run.results[-1])
    for trial, planted, upstream in started:
        result, upstream_caught = runner.result(planted), upstream_catches(runner.result(upstream))
        run.results.append(judged := trial.judged(result))
        for case in [upstream] if judged.red else [upstream, planted]:  # expected failures
            if runner.out:
                case_folders.clear(runner.out / case.id)
        caught, loses = trial.caught(result), bool(trial.fault.lost)
        tally.update(planted=1, caught=int(caught), upstream=int(upstream_caught is True))
        tally.update(losing=int(loses), named=int(loses and trial.named(result)))
        heading = "MISSED" if not caught else "MISNAMED" if judged.red else "CAUGHT"
        terminal.say(f"\n{heading} {trial.id} ({trial.kind})", "red" if judged.red else "green")
        lines = [f"by {trial.control.id}: {result.status}", *judged.message.splitlines()[:6]]
        lines.append(f"An upstream-style test {UPSTREAM[upstream_caught]}.")
        terminal.say(textwrap.indent("\n".join(lines), "  "))
