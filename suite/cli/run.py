"""`sameloss run` runs the selected cases."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sameloss.common.spec.phase import Phase
from sameloss.common.spec.scenario import Case
from sameloss.suite.cli import bisection, options
from sameloss.suite.cli.execution import execute_cases
from sameloss.suite.launch.pool import Archived
from sameloss.suite.report.shell import command_line
from sameloss.suite.report.terminal import Terminal
from sameloss.suite.results import Run
from sameloss.suite.run import catalogue
from sameloss.suite.run.runner import Runner
from sameloss.suite.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_files(parser)
    options.add_selection(parser)
    options.add_execution(parser)
    options.add_verdict(parser)


def main(arguments: argparse.Namespace) -> int:
    settings = options.settings_from(arguments)
    cases = options.selected_cases(arguments, settings)
    return execute(cases, settings, arguments.shard, bisect=arguments.bisect)


def execute(
    cases: Sequence[Case],
    settings: Settings,
    shard: tuple[int, int] | None = None,
    keep_all: bool = False,
    asked: bool = False,
    bisect: bool = False,
    archived: Mapping[Phase, Archived] | None = None,
) -> int:
    run = Run({}, shard=shard)
    if shard:
        run.selection, cases = [case.id for case in cases], catalogue.shard(cases, *shard)
    cases = [replace(case, repeat=case.repeat + repeated_options(settings)) for case in cases]
    run.unfinished = [case.id for case in cases]

    broken: set[str] = set()

    def work(runner: Runner, terminal: Terminal) -> None:
        broken.update(each.findings.broken for each in runner.installations.values())
        for result in runner.run(cases):
            run.results.append(result)
            terminal.show(result)

    status = execute_cases(
        run, settings, cases, work, keep_all=keep_all, all_frameworks=asked, archived=archived
    )
    return bisection.status_of(run, broken) if bisect else status


def repeated_options(settings: Settings) -> str:
    """The options that a case's repeat command needs to run it in the same way."""
    names = ("share_devices", "no_workarounds", "fail_on_skip", "seed", "device", "launcher")
    words = []
    for name in (*names, "torch_python", "paddle_python", "paddleformers_python"):
        if (value := getattr(settings, name)) != getattr(Settings, name):
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return f" {command_line(words)}" if words else ""
