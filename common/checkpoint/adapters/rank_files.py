"""What an adapter gets: the files of a checkpoint, each read by itself."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.checkpoint.mapping.storage import Storage

# An adapter lists the whole tensors as if the ranks' folder had two files of these names.
MODEL, OPTIMIZER = "model", "optimizer"
# The name of a layer's tensor. It tells a model from what else a rank saves.
LAYER = re.compile(r"(weight|bias)$")
UNRECORDED = "Nothing records how many there were, so the loss of the last ones may not be seen."


@dataclass
class RankFiles:
    """An adapter takes the tensors that it joins out of `parts`, and adds the whole ones.

    The weights have the model's own names. The optimizer's state is named as in the framework's
    own distributed checkpoint: `state.NAME.exp_avg` in Torch, and `NAME.moment1_0` in Paddle.
    """

    root: Path  # the folder that was asked for
    parts: dict[Path, Contents]  # by the file, index or sharded folder that has them
    storage: Storage  # what the user's mapping says
    unusable: list[str] = field(default_factory=list)  # such as replicas that differ
    unjoined: list[str] = field(default_factory=list)  # what stays in pieces, and what would help
    unjoined_optimizers: list[str] = field(default_factory=list)  # those that spare the weights
    writer: str = ""  # the library, if an adapter knows it
    joined: set[Path] = field(default_factory=set)  # the keys of `parts` that `whole` has made

    def whole(self, folder: Path, name: str) -> Contents:
        """Where to list the whole tensors of a folder of ranks, such as its MODEL."""
        self.joined.add(folder / name)
        return self.parts.setdefault(folder / name, Contents())

    def leave(self, reason: str, is_optimizer: bool = False) -> None:
        """Say what is not joined. If it is only an optimizer's state, the weights can be used."""
        self.unjoined.append(reason)
        if is_optimizer:
            self.unjoined_optimizers.append(reason)
