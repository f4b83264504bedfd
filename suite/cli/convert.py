"""`sameloss convert`"""

import argparse
from pathlib import Path

from sameloss.common.checkpoint.manifest import NAME
from sameloss.common.errors import CheckpointError
from sameloss.suite.convert import convert, locate
from sameloss.suite.inspection import reader_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SRC", help="a checkpoint, or their folder")
    parser.add_argument("target", type=Path, metavar="DST", help="the folder to write")
    parser.add_argument("--force", action="store_true", help="replace a portable checkpoint at DST")


def main(arguments: argparse.Namespace) -> int:
    source = locate(arguments.source)
    if not (source / NAME).exists() and reader_of(source):
        raise CheckpointError(
            f"{source} has no {NAME}: only checkpoints that sameloss saved can be converted"
        )
    manifest = convert(source, arguments.target, arguments.force)
    print(
        f"Wrote {arguments.target}: step {manifest.step}, "
        f"from {manifest.framework} {manifest.layout} ({manifest.kind})"
    )
    return 0
