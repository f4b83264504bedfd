"""What an adapter gets: the files of a checkpoint, each read by itself."""

from dataclasses import dataclass, field
from pathlib import Path

from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.checkpoint.mapping.storage import Storage

# An adapter lists the whole tensors as if the ranks' folder had two files of these names.
MODEL, OPTIMIZER = "model", "optimizer"


@dataclass
class RankFiles:
    """An adapter takes the tensors that it joins out of `parts`, and adds the whole ones.

    The weights have the model's own names. The optimizer's state is named as in the framework's
    own distributed checkpoint: `state.NAME.exp_avg` in Torch, and `NAME.moment1_0` in Paddle.
    """

    parts: dict[Path, Contents]  # by the file, index or sharded folder that has them
    storage: Storage  # what the user's mapping says
    unusable: list[str] = field(default_factory=list)  # such as replicas that differ
    unjoined: list[str] = field(default_factory=list)  # what stays in pieces, and what would help
