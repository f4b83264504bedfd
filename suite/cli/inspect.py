"""`sameloss inspect` lists what a checkpoint holds, and says whether it is complete."""

import argparse
import math
from pathlib import Path

from sameloss.common.checkpoint.inspection import inspect


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", type=Path, metavar="CHECKPOINT", help="portable, DCP or Paddle flex"
    )


def main(arguments: argparse.Namespace) -> int:
    found = inspect(arguments.checkpoint)
    rows = [(name, f"{dtype} {list(shape)}") for name, (dtype, shape) in found.tensors.items()]
    rows += [(name, "an object, not read") for name in found.objects]
    width = min(70, max((len(name) for name, _ in rows), default=0))
    for name, description in rows:
        print(f"{name if name.isprintable() else ascii(name):<{width}}  {description}")
    elements = sum(math.prod(shape) for _, shape in found.tensors.values())
    print(f"\n{found.folder}: {found.kind}, {len(found.tensors)} tensors, {elements:,} elements")
    if manifest := found.manifest:
        print(
            f"Step {manifest.step}, {manifest.consumed_samples} samples consumed, "
            f"saved by {manifest.framework} in layout {manifest.layout}"
        )
        print(f"Integrity: whole. All {len(manifest.files)} files match their checksums.")
    else:
        print("Step: unknown. sameloss did not save it, so it has no manifest and no checksums.")
        print("Integrity: the structure is complete. The contents cannot be verified.")
    return 0
