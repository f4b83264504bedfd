"""`sameloss explore` draws scenarios at random, and shrinks those that fail."""

import argparse
import time
from dataclasses import replace

from sameloss.common.errors import BuildError, require
from sameloss.suite.backend import FRAMEWORKS
from sameloss.suite.cli import options
from sameloss.suite.cli.execution import execute_cases
from sameloss.suite.cli.run import repeated_options
from sameloss.suite.explore.features import describe
from sameloss.suite.explore.search import Finding, Search
from sameloss.suite.report.terminal import Terminal
from sameloss.suite.report.text import counted
from sameloss.suite.results import Result, Run
from sameloss.suite.run.expectations import DRAWN
from sameloss.suite.run.runner import Runner
from sameloss.suite.settings import word

MAX_MINUTES = 24 * 60
STILL_DRAWING = f"{DRAWN}.rest"  # unfinished until the time is up, so that a killed run is red


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--minutes", type=float, default=5.0, metavar="M", help="how long to draw (default: 5)")
    add("--framework", type=word, choices=FRAMEWORKS, help="default: all that are installed")
    options.add_execution(parser, "the same seed draws the same scenarios (default: 0)")
    options.add_verdict(parser, bisect=False)


def main(arguments: argparse.Namespace) -> int:
    minutes = arguments.minutes
    require(0 < minutes <= MAX_MINUTES, f"--minutes must be above 0 and at most {MAX_MINUTES}")
    given = options.settings_from(arguments)
    seed, settings = given.seed or 0, replace(given, seed=None)
    wanted = [settings.framework] if settings.framework else list(FRAMEWORKS)
    run, findings = Run({}, unfinished=[STILL_DRAWING]), list[Finding]()

    def work(runner: Runner, terminal: Terminal) -> None:
        began, shown = time.monotonic(), set()

        def report(result: Result) -> None:
            run.results.append(result)
            if result.id not in shown:
                shown.add(result.id)
                run.unfinished = sorted([*run.unfinished, result.id], key=lambda n: (len(n), n))
                terminal.show(result)
                terminal.set_progress(min(time.monotonic() - began, 60 * minutes), 60 * minutes)

        frameworks = _usable(runner, wanted, terminal)
        assert runner.out
        search = Search(runner, frameworks, seed, runner.out, report, repeated_options(settings))
        search.findings, run.environment["seed"] = findings, str(seed)
        terminal.say(f"Exploring with seed {seed}, for {minutes:g} min.")
        search.run(lambda _: time.monotonic() - began < 60 * minutes)
        run.unfinished.remove(STILL_DRAWING)

    def sum_up(terminal: Terminal, run: Run) -> None:
        terminal.sum_up(run, {name for finding in findings for name in finding.others})
        pace = len(run.results) / max(run.seconds / 60, 1e-9)
        terminal.say(f"Explored {counted(len(run.results), 'scenario')}, {pace:.0f} a minute.")
        for each in findings:
            times = counted(1 + len(each.others), "time")
            where = each.file or "not shrunk"
            terminal.say(f"Found {times}: {describe(each.choices)} ({where})", "red")

    return execute_cases(run, settings, [], work, sum_up, frameworks=wanted)


def _usable(runner: Runner, wanted: list[str], terminal: Terminal) -> list[str]:
    usable = []
    for name in wanted:
        installation, kind = runner.installations[name], runner.settings.device
        if installation.findings.broken:
            raise BuildError(installation.findings.broken)
        has_device = kind in ("auto", "cpu", *(each.kind for each in installation.devices))
        if lack := installation.findings.missing or (not has_device and f"{name} sees no {kind}"):
            terminal.say(f"Not explored: {lack}", "yellow")
        else:
            usable.append(name)
    if not usable:
        raise BuildError("there is no framework to explore")
    return usable
