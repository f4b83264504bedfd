"""What lets paddleformers start without a GPU or PaddleFleet. None of it does arithmetic."""

import importlib.util
import sys
from types import ModuleType
from typing import Any

from sameloss.suite.backend.context import RankContext
from sameloss.suite.worker.workarounds import unproven


def satisfy_imports() -> None:
    """Stand in for what some families import from PaddleFleet. Their plain classes never use it."""
    if _has_paddlefleet():
        return
    provider = type("GPTModelProvider", (), {"transform_rules": {}})
    _add("paddleformers.transformers.gpt_provider", GPTModelProvider=provider)
    _add("paddlefleet_ops", is_deep_ep_available=bool, is_hybrid_ep_available=bool)


def start(_: RankContext) -> None:
    """Do the same for a stand-alone script, and say so in its result."""
    satisfy_imports()
    if not _has_paddlefleet():
        unproven("PaddleFleet, of which only the imports are satisfied")


def _has_paddlefleet() -> bool:
    return importlib.util.find_spec("paddlefleet") is not None


def _add(name: str, **attributes: Any) -> None:
    module = sys.modules.setdefault(name, ModuleType(name))  # noqa: TID251
    vars(module).update(attributes)


def without_gpu_kernels(context: RankContext) -> dict[str, bool]:
    """The library's own settings that avoid the kernels which only a GPU has."""
    if context.device.kind == "gpu":
        return {}
    unproven("paddleformers' fused RMSNorm and its vocabulary-parallel loss, which need a GPU")
    return {"fuse_rms_norm": False, "tensor_parallel_output": False}
