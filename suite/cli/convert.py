"""`sameloss convert` turns a native checkpoint into a portable one."""

import argparse
import errno
from pathlib import Path

from sameloss.common.checkpoint import formats
from sameloss.common.checkpoint.convert import convert, locate
from sameloss.common.checkpoint.manifest import NAME
from sameloss.common.errors import CheckpointError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SRC", help="a checkpoint, or their folder")
    parser.add_argument("target", type=Path, metavar="DST", help="the folder to write")
    parser.add_argument("--force", action="store_true", help="replace a portable checkpoint at DST")


def main(arguments: argparse.Namespace) -> int:
    source = locate(arguments.source)
    if not (source / NAME).exists() and formats.recognise(source):
        raise CheckpointError(
            f"{source} has no {NAME}: only checkpoints that sameloss saved can be converted"
        )
    try:
        manifest = convert(source, arguments.target, arguments.force)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # these name no file
            raise
        raise CheckpointError(f"cannot write {arguments.target}: {error.strerror}") from None
    print(
        f"Wrote {arguments.target}: step {manifest.step}, "
        f"from {manifest.framework} {manifest.layout} ({manifest.kind})"
    )
    return 0
