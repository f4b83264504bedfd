"""`sameloss diff` prints what changed between two runs, or between two checkpoints."""

import argparse
import math
from pathlib import Path

from sameloss.common.checkpoint import formats
from sameloss.common.checkpoint.inspection.folders import holds_checkpoint
from sameloss.common.checkpoint.inspection.names import CHECKPOINT
from sameloss.common.checkpoint.inspection.opening import is_ours
from sameloss.common.checkpoint.inspection.run_folders import open_run
from sameloss.common.errors import require

RESULTS = "results.json"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", type=Path, metavar="OLD", help="a run's folder or results.json, or a checkpoint")
    add("new", type=Path, metavar="NEW", help="what to compare with it")
    add(
        "--rtol",
        type=float,
        metavar="R",
        help="for checkpoints: the gap to allow, as a share of a tensor's largest value",
    )
    add(
        "--mapping",
        type=Path,
        metavar="FILE",
        help="for checkpoints: compare their models, one of them under the names that FILE gives",
    )


def main(arguments: argparse.Namespace) -> int:
    """Compare runs or checkpoints. Only the needed half is imported, since each is slow to load."""
    paths, rtol = (arguments.old, arguments.new), arguments.rtol
    if not any(map(_is_checkpoint, paths)):
        from sameloss.suite.cli import diff_runs

        require(rtol is None, f"--rtol is for checkpoints, and {paths[0]} is none")
        require(not arguments.mapping, f"--mapping is for checkpoints, and {paths[0]} is none")
        return diff_runs.main(*paths)
    from sameloss.suite.cli import diff_checkpoints

    require(rtol is None or 0 <= rtol < math.inf, "--rtol must be a number from 0 up")
    return diff_checkpoints.main(*paths, rtol or 0.0, arguments.mapping)


def _is_checkpoint(path: Path) -> bool:
    """A trainer may leave a `results.json` of its own beside its weights."""
    if formats.recognise(path) or is_ours(path):
        return True
    if not path.is_dir():
        return bool(CHECKPOINT.fullmatch(path.name))
    if (path / RESULTS).exists() and b'"format"' in (path / RESULTS).read_bytes():
        return False
    return holds_checkpoint(path) or open_run(path) is not None
