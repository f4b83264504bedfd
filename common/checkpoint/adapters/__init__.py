"""Joins the files that a library's ranks have saved into whole tensors. Each has one adapter."""

from collections.abc import Callable

from sameloss.common.checkpoint.adapters import deepspeed, megatron, torch_ranks
from sameloss.common.checkpoint.adapters.fleet import joining as fleet
from sameloss.common.checkpoint.adapters.rank_files import RankFiles

# An adapter finds its library's files, if there are any, and replaces what they hold. It raises
# CheckpointError if a rank's file is missing.
ADAPTERS: list[Callable[[RankFiles], None]] = [
    deepspeed.join,
    fleet.join,
    megatron.join,
    torch_ranks.join,
]
