"""Finds paddleformers' class for a type of model, and loads it into a layout."""

import importlib
import json
from pathlib import Path
from types import ModuleType
from typing import Any

import paddleformers

from sameloss.common.checkpoint import huggingface
from sameloss.paddle_cases.backend.library import shims, workarounds
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.trainer import Unsupported
from sameloss.suite.worker.workarounds import unproven

LIBRARY = f"paddleformers {paddleformers.__version__}"
NEED_A_DEVICE = ("ernie4_5_moe",)  # no setting of theirs avoids `expand_modality_expert_id`


def module_of(family: str) -> ModuleType:
    shims.satisfy_imports()
    known = importlib.import_module("paddleformers.transformers.auto.configuration")
    if family not in known.CONFIG_MAPPING_NAMES:
        raise Unsupported(f"{LIBRARY} has no model of the type {family}")
    package = known.model_type_to_module_name(family)
    try:
        return importlib.import_module(f"paddleformers.transformers.{package}.modeling")
    except ImportError as error:
        if "paddlefleet" in str(error):
            raise Unsupported(f"{LIBRARY} builds {family} only on PaddleFleet") from None
        raise


def class_of(family: str, is_pipeline: bool) -> Any:
    """Where the usual class is built on PaddleFleet, take the plain one, which is `Deprecated`."""
    module, ending = module_of(family), "ForCausalLMPipe" if is_pipeline else "ForCausalLM"
    own = {n: c for n, c in vars(module).items() if getattr(c, "__module__", "") == module.__name__}
    usual = next((name for name in own if name.endswith(ending)), None)
    if usual is None:
        raise Unsupported(f"{LIBRARY} has no class *{ending} for {family}")
    if plain := own.get(f"{usual}Deprecated"):
        unproven(f"paddleformers' {usual}, which needs PaddleFleet. {plain.__name__} ran")
        return plain
    if "__new__" in vars(own[usual]):  # by which it returns a model of PaddleFleet's
        raise Unsupported(f"{LIBRARY} builds {family} only on PaddleFleet")
    return own[usual]


def from_pretrained(folder: Path, family: str, context: RankContext) -> Any:
    layout = context.layout
    if family in NEED_A_DEVICE and context.device.is_cpu:
        raise Unsupported(f"{LIBRARY} routes the experts of {family} by kernels that a CPU lacks")
    chosen = class_of(family, layout.pp > 1)
    config = chosen.config_class.from_pretrained(str(folder))
    settings = shims.without_gpu_kernels(context) | {
        "tensor_model_parallel_size": layout.tp,
        "tensor_parallel_rank": context.tp_rank,
        "pipeline_model_parallel_size": layout.pp,
    }
    for name, value in settings.items():
        setattr(config, name, value)
    workarounds.leave_padding_unset(config, json.loads((folder / huggingface.CONFIG).read_text()))
    workarounds.give_rope_a_factor(config)
    if layout.pp > 1:
        workarounds.name_the_pipes_layers(config, chosen)
    return chosen.from_pretrained(str(folder), config=config, dtype="float32")
