"""What our trainer for Paddle's auto-parallel API can run. This module imports no framework."""

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Generate, Phase, Save

WORKAROUNDS = (
    "auto_parallel_takes_an_uneven_split",
    "linear_leaves_gradients_partial",
    "reading_sharded_state_takes_no_step",
    "one_process_loads_a_distributed_tensor",
)
STAGES = {"stage1": "ShardingStage1", "stage2": "ShardingStage2", "stage3": "ShardingStage3"}
# Before 3.3, stage 2 is stage 1 under another name, and stage 3 needs a GPU's reduce-scatter.
GRADIENT_SHARDING = "paddle.distributed.ShardingStage2._register_hook_for_param_grad"
LACKS = "sameloss's auto-parallel trainer does not support"
AS_ASKED = "one that splits each tensor as asked"


def obstacle(phase: Phase, device: str) -> str | None:
    layout, recipe, optimizer = phase.layout, phase.recipe, phase.recipe.optimizer
    if not phase.trains:
        return None
    if optimizer.kind not in ("adamw", "sgd") or (optimizer.kind == "sgd" and optimizer.momentum):
        return "paddle.distributed.shard_optimizer takes only AdamW and SGD without momentum"
    if layout.sharding not in (None, *STAGES):
        return f"auto-parallel has no sharding {layout.sharding!r}, only {', '.join(STAGES)}"
    if layout.pp > 1:
        return (
            f"{LACKS} a pipeline. In Paddle's CPU build, a rank crashes in GetDefaultPlace "
            "at the first operator of another stage"
        )
    rows = (row for each in phase.chain for row in each.recipe.parameters.values())
    asked_for = {
        "split sequences": layout.sequence_parts > 1,
        "stage 2 or 3 with TP": layout.sharding in ("stage2", "stage3") and layout.tp > 1,
        "experts": recipe.has_experts,
        "LoRA": recipe.model.lora,
        "an untied output layer": not recipe.model.tied,
        "dropout in attention": recipe.model.attention_dropout,
        "frozen or thawed parameters": not all(row.trains for row in rows),
        "an average of the weights": recipe.average,
        "a vocabulary-parallel loss": recipe.loss_parallel,
        "recomputation": recipe.recompute,
        "to_static": recipe.compile,
        recipe.precision: recipe.precision != "fp32",
        "a choice of the optimizer's implementation": optimizer.implementation != "default",
        "generation": phase.has(Generate),
        "a background save": any(save.background for save in _saves(phase)),
        "Hugging Face files": any(s.huggingface for each in phase.chain for s in _saves(each)),
    }
    lacking = [feature for feature, is_asked_for in asked_for.items() if is_asked_for]
    return f"{LACKS} {lacking[0]}" if lacking else None


def _saves(phase: Phase) -> list[Save]:
    return [action for action in phase.actions if isinstance(action, Save)]


def needs(phase: Phase) -> list[str]:
    names = ["paddle.distributed.parallelize", "paddle.base.core.dtensor_from_local"]
    return [*names, GRADIENT_SHARDING] if phase.layout.sharding in ("stage2", "stage3") else names


def classes_asked_for(layout: Layout) -> dict[str, str]:
    stage = STAGES[layout.sharding] if layout.sharding else "_ShardingStage0"
    return {"sharding": stage, "layout": AS_ASKED}
