"""`sameloss check` tells whether the user's own trainer resumes exactly."""

import argparse
import math
import os
import platform
import shlex
import shutil
import signal
import textwrap
from pathlib import Path

import sameloss
from sameloss.common.checkpoint.mapping.files import load_mapping
from sameloss.common.errors import UsageError, require
from sameloss.suite.check.baseline import files as baselines
from sameloss.suite.check.checking import check
from sameloss.suite.check.request import DEFAULT_STOP, STEP_LIMIT, STEPS_PAST_STOP, Command, Request
from sameloss.suite.check.runner.save_folders import require_usable
from sameloss.suite.launch import signals
from sameloss.suite.report import outputs
from sameloss.suite.report.outputs import DEFAULT_OUT
from sameloss.suite.report.ownership import JUNIT, PAGE
from sameloss.suite.report.shell import command_line
from sameloss.suite.report.streams import complain
from sameloss.suite.report.terminal import Terminal
from sameloss.suite.results import NAME, Run

MAX_STEP = 10**9
TRACING = ("against", "record", "baseline")  # the options that compare layers
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# The heading, style and exit status for each verdict. Any other status means the command failed.
VERDICTS = {
    "pass": ("PASS", "bold green", 0),
    "fail": ("FAIL", "bold red", 1),
    "skip": ("CANNOT TELL", "bold yellow", 3),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    parser.epilog = (
        "COMMAND is your trainer, with no edit. To check a resume, it must save to {dir} "
        "($SAMELOSS_DIR) and resume from what it finds there. --against, --record and --baseline "
        "compare its layers instead. Exit status: 0 the same, 1 it differs, 2 bad usage or the "
        "command failed, 3 cannot tell."
    )
    add = parser.add_argument
    add("--stop-at", type=int, action="append", default=[], metavar="N",
        help="stop it at step N; may be repeated (default: after its first save, and "
        f"{DEFAULT_STOP} or later)")  # fmt: skip
    add("--steps", type=int, metavar="N",
        help=f"end every run at step N (default: the last stop + {STEPS_PAST_STOP}, or past the "
        f"next save; {DEFAULT_STOP + STEPS_PAST_STOP} with --against or --record)")  # fmt: skip
    add("--kill-during-save", action="store_true", help="also kill it at several points of a save")
    add("--signal", metavar="NAME", help="at a stop, send a signal such as TERM, and let it save")
    add("--thorough", action="store_true",
        help="kill during a save, resume twice, and run past an epoch's end "
        f"(for up to {STEP_LIMIT} more steps)")  # fmt: skip
    add("--ignore", action="append", default=[], metavar="PATTERN",
        help="leave out state of this name, with * for any text; may be repeated")  # fmt: skip
    add("--resume-with", metavar="'COMMAND'", help="resume under this command instead")
    add("--against", metavar="'COMMAND'", help="compare with this port of it, layer by layer")
    add("--same-start", action="store_true", help="give the port the original's starting weights")
    add("--mapping", type=Path, metavar="FILE",
        help="rules that pair the two trainers' tensors, in TOML or JSON")  # fmt: skip
    add("--record", type=Path, metavar="FILE", help="write a baseline of its first steps")
    add("--baseline", type=Path, metavar="FILE", help="run it once, and compare with that baseline")
    add("--exact", action="store_true", help="fail unless it has the baseline's bits")
    add("--dir", type=Path, metavar="PATH",
        help="the folder that the trainer's configuration names; new or empty")  # fmt: skip
    add("--losses-only", action="store_true", help="compare no tensor, and pass on equal losses")
    add("--no-guard", action="store_true",
        help="do not protect the checkpoints outside {dir}, on a system that cannot")  # fmt: skip
    add("--cpu-bridge", action="store_true",
        help="run a Paddle trainer that was written for GPUs on a machine with none")  # fmt: skip
    add("--rtol", type=float, metavar="R", help="let each loss differ by R times its size")
    add("--timeout", type=float, default=Request.timeout, metavar="SECONDS",
        help=f"for each start of the command (default: {Request.timeout:g})")  # fmt: skip
    add("--out", type=Path, metavar="DIR", help="where the results go (default: results)")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="your trainer")


@signals.held()
def main(arguments: argparse.Namespace) -> int:
    request, terminal = request_of(arguments), Terminal(0)
    if request.folder:
        require_usable(request.folder, arguments.out or DEFAULT_OUT, [request.id, JUNIT])
    if request.record:
        _require_apart(request.record, request, arguments.out or DEFAULT_OUT)
    environment = {"sameloss": sameloss.__version__, "python": platform.python_version()}
    run = Run(environment | {"command": command_line(request.command)}, unfinished=[request.id])
    with outputs.claimed(arguments.out, run, [request.id]) as out:
        outputs.begin(run, out)
        try:
            result = check(request, out, terminal.say)
            run.results, run.unfinished, run.seconds = [result], [], result.seconds
        finally:
            if unwritten := outputs.finish(run, out):
                complain(unwritten)
    if result.status not in VERDICTS:
        complain("\n".join([result.message, *result.notes, f"Logs: {result.folder}"]))
        return 2
    heading, style, status = VERDICTS[result.status]
    terminal.say(f"\n{heading}", style)
    report = "" if unwritten else f"\n{'Report:':<14}{out / PAGE}"
    terminal.say(textwrap.indent(result.explanation + report, "  "))
    return status or (2 if unwritten else 0)


def request_of(arguments: argparse.Namespace) -> Request:
    """Turn the options into a request. Raises UsageError for those that do not fit."""
    words = arguments.command[arguments.command[:1] == ["--"] :]
    require(words, "give the command after --, as in: sameloss check -- python train.py {dir}")
    stops, steps = sorted(set(arguments.stop_at)), arguments.steps
    modes = [f"--{each}" for each in TRACING if getattr(arguments, each) is not None]
    require(not modes[1:], f"{' and '.join(modes)} cannot go together")
    for mode in modes:
        stopping = [stops, arguments.kill_during_save, arguments.signal, arguments.thorough]
        require(
            not any(stopping) and arguments.resume_with is None,
            f"{mode} stops no command, so it takes no --stop-at, --resume-with, "
            "--kill-during-save, --signal or --thorough",
        )
    _require_baseline(arguments)
    require(
        arguments.against is not None or not arguments.same_start, "--same-start needs --against"
    )
    require(
        not (arguments.same_start and arguments.losses_only),
        "--same-start works on the tensors, so it cannot go with --losses-only",
    )
    if arguments.mapping:
        require(
            arguments.against is not None and not arguments.losses_only,
            "--mapping needs --against, and cannot go with --losses-only",
        )
        load_mapping(arguments.mapping)
    require(all(0 <= stop <= MAX_STEP for stop in stops), f"--stop-at must be from 0 to {MAX_STEP}")
    least = max(stops, default=0 if modes else DEFAULT_STOP) + 1
    require(
        steps is None or steps >= least,
        f"--steps must be {least} or more, to leave something to compare",
    )
    require(all(each.strip("*") for each in arguments.ignore), "--ignore needs a name")
    require(0 < arguments.timeout < math.inf, "--timeout must be a number of seconds above 0")
    require(arguments.rtol is None or 0 <= arguments.rtol < 1, "--rtol must be from 0 to below 1")
    return Request(
        _runnable(words),
        tuple(stops),
        steps,
        arguments.timeout,
        arguments.rtol,
        _split("--resume-with", arguments.resume_with),
        _split("--against", arguments.against),
        arguments.kill_during_save,
        _signal(arguments.signal),
        arguments.thorough,
        tuple(dict.fromkeys(arguments.ignore)),
        arguments.same_start,
        arguments.dir,
        arguments.losses_only,
        not arguments.no_guard,
        arguments.cpu_bridge,
        mapping=arguments.mapping,
        record=arguments.record,
        baseline=arguments.baseline,
        exact=arguments.exact,
    )


def _require_baseline(arguments: argparse.Namespace) -> None:
    """Check the options of a baseline, and its file."""
    record, baseline = arguments.record, arguments.baseline
    require(baseline or not arguments.exact, "--exact needs --baseline")
    require(
        not ((record or baseline) and arguments.losses_only),
        "a baseline holds the layers, so it cannot go with --losses-only",
    )
    if record:
        require(not arguments.ignore, "--record keeps everything: give --ignore to --baseline")
        require(arguments.steps is None or arguments.steps > 1, "--record needs 2 --steps or more")
        baselines.require_replaceable(record)
    if baseline:
        require(
            arguments.steps is None, "--baseline makes the recorded steps, and takes no --steps"
        )
        baselines.read(baseline)


def _require_apart(file: Path, request: Request, out: Path) -> None:
    """Refuse a place that `check` clears, or writes its reports to."""
    taken = [out / name for name in (request.id, JUNIT, PAGE, NAME)] + [request.folder]
    real = Path(os.path.realpath(file))
    require(
        real != Path(os.path.realpath(out))
        and not any(each and real.is_relative_to(os.path.realpath(each)) for each in taken),
        f"--record {file} is where `check` keeps its own files: choose another",
    )


def _signal(name: str | None) -> signal.Signals | None:
    if name is None:
        return None
    plain = name.upper().removeprefix("SIG")
    found = next((each for each in SIGNALS if plain in (each.name[3:], str(each.value))), None)
    known = ", ".join(each.name[3:] for each in SIGNALS)
    require(found, f"--signal must be one of {known}, not {name!r}")
    return found


def _split(option: str, text: str | None) -> Command:
    if text is None:
        return ()
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"cannot read the command of {option}: {str(error).lower()}") from None
    require(words, f"{option} needs a command")
    return _runnable(words)


def _runnable(words: list[str]) -> Command:
    hint = ""
    if "=" in words[0] or " " in words[0]:
        hint = ": no shell reads the command, so use `env NAME=VALUE ...` or `sh -c '...'`"
    require(shutil.which(words[0]), f"cannot find a program {words[0]!r} to run{hint}")
    return tuple(words)
