"""What the neighbours of a source that is one file add to it."""

import re

from sameloss.common.checkpoint.inspection import names
from sameloss.common.checkpoint.inspection.opened import Checkpoint
from sameloss.common.checkpoint.inspection.opening import open_checkpoint

_RANK = re.compile(rf"(?:{names.RANK_FILE.pattern})\d*", re.I)


def complete(checkpoint: Checkpoint) -> None:
    """Add Paddle's file of the optimizer. Refuse one rank's file, which may look like a model."""
    path = checkpoint.path
    if not path.is_file():
        return
    pattern = _RANK.sub("", path.name)
    for other in sorted(path.parent.iterdir()) if pattern != path.name else ():
        if other != path and other.name != pattern == _RANK.sub("", other.name):
            checkpoint.unjoined_weights.append(
                f"it is one rank's file, and {other.name} is another's: convert their folder"
            )
    if path.suffix == ".pdparams" and (twin := path.with_suffix(".pdopt")).is_file():
        state = open_checkpoint(twin)
        checkpoint.contents.add(state.contents, f"{twin.name}/")
        checkpoint.errors += state.errors
