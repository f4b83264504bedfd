"""The file in which each rank keeps what is no tensor: its schedule, scaler and generators."""

from pathlib import Path
from typing import Any

import paddle

from sameloss.common.checkpoint.manifest import Manifest
from sameloss.paddle_cases.backend import device
from sameloss.suite.backend.context import RankContext


def save(folder: Path, context: RankContext, **state: Any) -> None:
    state = {"scaler": {}, "rng": [device.generator_state(context)], **state}
    paddle.save(state, str(folder / f"rank-{context.rank}.pdstates"))


def load(folder: Path, context: RankContext, manifest: Manifest) -> dict[str, Any]:
    """The saved state. It has generators only if they are valid for this rank."""
    has_own = manifest.has_generators_for(context.layout, context.device.kind)
    state = paddle.load(str(folder / f"rank-{context.rank if has_own else 0}.pdstates"))
    return {key: state[key] for key in state if has_own or key not in ("rng", "tracker")}
