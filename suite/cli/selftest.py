"""`sameloss selftest`"""

import argparse
import shutil
import textwrap
import time

from sameloss.common.errors import require
from sameloss.suite.backend import FRAMEWORKS
from sameloss.suite.cli import options
from sameloss.suite.faults.trials import Trial, trials, upstream_catches
from sameloss.suite.report.outputs import claimed, write_outputs
from sameloss.suite.report.results import Result, Run
from sameloss.suite.report.terminal import Terminal
from sameloss.suite.runner import Runner
from sameloss.suite.settings import TIERS, word


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-k",
        dest="patterns",
        action="append",
        metavar="TEXT",
        help="only faults with it in the name",
    )
    add("--tier", type=word, choices=TIERS, help="quick plants one fault of each kind")
    add("--framework", type=word, choices=FRAMEWORKS)
    options.add_execution(parser)


def main(arguments: argparse.Namespace) -> int:
    settings, started = options.settings_from(arguments), time.monotonic()
    chosen = [
        trial
        for trial in trials(settings.tier)
        if any(text in trial.id for text in arguments.patterns or [""])
        and (not settings.framework or trial.control.frameworks == [settings.framework])
    ]
    require(chosen, "no fault matches")
    controls = list({trial.control.id: trial.control for trial in chosen}.values())
    frameworks = dict.fromkeys(name for case in controls for name in case.frameworks)
    with claimed(settings.out) as out:
        with Runner(settings, frameworks, out) as runner, Terminal(len(controls)) as terminal:
            runner.require_what_was_asked_for()
            run = Run(runner.environment())
            terminal.say("Clean controls:")
            for result in runner.run(controls):
                run.results.append(result)
                terminal.show(result)
            clean = {result.id: result for result in run.results}
            for trial in chosen:
                if (control := clean[trial.control.id]).status != "pass":
                    reason = control.message if control.status == "skip" else "its control is red"
                    run.results.append(Result(trial.id, "skip", message=reason))
                    terminal.say(f"SKIP  {trial.id}  ({reason})", "yellow")
            ready = [trial for trial in chosen if clean[trial.control.id].status == "pass"]
            tally = _try_all(ready, clean, runner, terminal, run)
        run.seconds = round(time.monotonic() - started, 2)
        write_outputs(run, out)
    ran = [result for result in clean.values() if result.status != "skip"]
    for result in ran:
        if result.red:
            terminal.say(f"\nFALSE ALARM {result.id}\n{result.explanation}", "red")
    terminal.say(f"\n{tally}\nFalse alarms: {sum(r.red for r in ran)} in {len(ran)} clean controls")
    terminal.close_with(run)
    return run.exit_status


def _try_all(
    ready: list[Trial], clean: dict[str, Result], runner: Runner, terminal: Terminal, run: Run
) -> str:
    cases = [(t.planted(clean[t.control.id].seconds), t.upstream()) for t in ready]
    for pair in cases:
        for case in pair:
            runner.start(case)
    caught = named = upstream = 0
    for trial, (planted, usual) in zip(ready, cases, strict=True):
        result, usual_catches = runner.result(planted), upstream_catches(runner.result(usual))
        run.results.append(judged := trial.judged(result))
        for case in (usual, *([] if judged.red else [planted])):  # red as they should be
            shutil.rmtree(f"{runner.out}/{case.id}", ignore_errors=True)
        caught += trial.caught(result)
        named += bool(trial.fault.lost) and trial.named(result)
        upstream += usual_catches
        verdict = (
            "WRONG" if judged.red and trial.caught(result) else "MISSED" if judged.red else "CAUGHT"
        )
        terminal.say(
            f"\n{verdict} {trial.id} ({trial.kind})", "bold red" if judged.red else "green"
        )
        lines = [f"by {trial.control.id}: {result.status}", *judged.message.splitlines()[:6]]
        lines.append(
            f"An upstream-style test {'catches it too' if usual_catches else 'misses it'}."
        )
        terminal.say(textwrap.indent("\n".join(lines), "  "))
    losing = sum(bool(trial.fault.lost) for trial in ready)
    return (
        f"Caught: {caught} of {len(ready)} faults, of {len({t.kind for t in ready})} kinds "
        f"(an upstream-style test: {upstream})\nNamed the lost state: {named} of {losing}"
    )
