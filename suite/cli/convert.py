"""`sameloss convert` turns a checkpoint into whole tensors that either framework loads."""

import argparse
import errno
from pathlib import Path

from sameloss.common.checkpoint.conversion import converting
from sameloss.common.checkpoint.conversion.containers import shown
from sameloss.common.checkpoint.conversion.converting import PORTABLE, SAFETENSORS, Converted
from sameloss.common.checkpoint.convert import convert
from sameloss.common.checkpoint.formats.views import Start
from sameloss.common.checkpoint.inspection.opened import Checkpoint
from sameloss.common.checkpoint.inspection.opening import has_recipe
from sameloss.common.checkpoint.inspection.run_folders import Member, open_run
from sameloss.common.checkpoint.mapping.files import load_mapping
from sameloss.common.errors import CheckpointError, require
from sameloss.common.wording import abridged
from sameloss.suite.report.checkpoint_text import progress, say, say_rows
from sameloss.suite.report.text import counted, one_line


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="SRC", help="a checkpoint, or a run's folder")
    add("target", type=Path, metavar="DST", help="the folder to write")
    add(
        "--to",
        choices=(PORTABLE, SAFETENSORS),
        default=PORTABLE,
        help="the weights and the optimizer's state for load_portable (the default), or the "
        "weights alone for from_pretrained",
    )
    add("--mapping", type=Path, metavar="FILE", help="other names, and what the files do not say")
    add("--force", action="store_true", help="replace an earlier portable result at DST")


def main(arguments: argparse.Namespace) -> int:
    try:
        with progress() as start:
            checkpoint, found = _convert(arguments, start)
    except CheckpointError as error:  # it may quote a file's own text
        raise CheckpointError(one_line(str(error))) from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # these name no file
            raise
        raise CheckpointError(f"cannot write {arguments.target}: {error.strerror}") from None
    if found:
        _say_result(checkpoint, found, arguments.target, arguments.to)
    elif manifest := checkpoint.manifest:
        say(
            f"Wrote {arguments.target}: step {manifest.step}, "
            f"from {manifest.framework} {manifest.layout} ({manifest.kind})"
        )
    return 0


def _convert(arguments: argparse.Namespace, start: Start) -> tuple[Checkpoint, Converted | None]:
    """The suite's own checkpoints keep their recipe, and become portable checkpoints."""
    rules, target = load_mapping(arguments.mapping), arguments.target
    run = open_run(arguments.source)
    source = run.chosen() if run else Member("", arguments.source, is_numbered=True)
    if arguments.to == PORTABLE and has_recipe(source.path):
        require(
            not arguments.mapping,
            f"{source.path} is the suite's own checkpoint: --mapping needs --to {SAFETENSORS}",
        )
        manifest = convert(source.path, target, arguments.force, start)
        return Checkpoint(source.path, manifest=manifest), None
    checkpoint = source.open(rules.storage)
    found = converting.convert_model(
        checkpoint, target, arguments.to, rules, arguments.force, start
    )
    return checkpoint, found


def _say_result(checkpoint: Checkpoint, found: Converted, target: Path, form: str) -> None:
    model = found.model
    size = sum(model.weights[name].size for name in model.untied)
    what = "a portable model" if form == PORTABLE else "the weights"
    say(f"Wrote {target}: {what}, from {checkpoint.path} ({checkpoint.format})")
    places = [f", from {shown(each)}" if each else "" for each in (*found.containers, "", "")]
    say(f"Weights: {counted(len(model.untied), 'tensor')}, {size:,} elements{places[0]}")
    if model.optimizer:
        owners = counted(len(model.slots), "parameter")
        say(f"Optimizer: {model.optimizer}, with the state of {owners}{places[1]}")
    elif form == PORTABLE:
        say("Optimizer: none")
    if form == PORTABLE and model.as_saved:
        names = abridged([name for name in model.untied if name in model.as_saved])
        say(f"The files do not say which way to read {names}. The loading model will.")
    if model.numbering:
        say(
            "The optimizer's state has only numbers. The optimizer that loads it must list its "
            "parameters as the saved one did."
        )
    for note in checkpoint.notes:
        say(note)
    rows = [(key, counted(count, "item")) for key, count in found.left_out.items()]
    if rows := rows + [(name, "a file") for name in checkpoint.others]:
        say()
        say("Left out")
        say_rows(rows, rest=". `sameloss inspect --json` lists everything")
