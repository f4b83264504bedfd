"""Where our trainer cannot use torchao's float8 or its 8-bit AdamW. This imports no framework."""

import math

from sameloss.common.spec.phase import Convert, Load, Phase, Save

# torchao quantizes a shard of a moment only if it is this large, and is made of whole blocks.
SMALLEST, BLOCK = 4096, 256


def obstacle(phase: Phase, chunks: int) -> str | None:
    """Why the phase's float8 or 8-bit state cannot run, with `chunks` stages on each rank."""
    if not phase.trains:
        return None
    unsupported = _unsupported(phase) if phase.recipe.is_quantized else None
    return unsupported or _state_obstacle(phase, chunks)


def _unsupported(phase: Phase) -> str | None:
    layout, recipe = phase.layout, phase.recipe
    for is_asked_for, what in (
        (layout.tp > 1, "tensor parallelism"),
        (layout.cp > 1, "context parallelism"),
        (recipe.has_experts, "experts"),
        (layout.sharding not in (None, "fsdp2", "hsdp"), f"the sharding {layout.sharding}"),
        (recipe.precision == "fp16", "fp16"),
        (recipe.compile, "compiled blocks"),
    ):
        if is_asked_for:
            return f"sameloss does not combine float8 or 8-bit state with {what}"
    return None


def _state_obstacle(phase: Phase, chunks: int) -> str | None:
    loads_state = any(isinstance(a, Load) and not a.weights_only for a in phase.actions)
    sharers = phase.chain if loads_state or phase.has(Convert) else (phase,)
    if all(each.recipe.optimizer.state_bits == 32 for each in sharers):
        return None
    holdings = {(each.layout, each.recipe.optimizer, each.recipe.trained) for each in sharers}
    for blocked, reason in (
        (phase.has(Convert), "a portable checkpoint has no place for 8-bit codes and scales"),
        (
            len(holdings) > 1,
            "torchao quantizes each shard by itself, so sameloss resumes 8-bit state only with "
            "the layout, the optimizer and the trained parameters that saved it",
        ),
        (
            any(isinstance(action, Save) and action.background for action in phase.actions),
            "dcp.async_save raises on 8-bit state (background_save_takes_8_bit_state)",
        ),
        (
            loads_state and chunks > 1,
            "each of a rank's stages loads a copy of the state, and 8-bit state cannot be copied "
            "(deepcopy_takes_8_bit_state)",
        ),
        (
            phase.recipe.optimizer.implementation != "default",
            "torchao's AdamW8bit has only one implementation",
        ),
        (
            not _quantizes_a_moment(phase),
            f"torchao gives 8 bits only to a shard of {SMALLEST} or more elements, in whole blocks "
            f"of {BLOCK}, and this model's layers have none: raise Model.hidden",
        ),
    ):
        if blocked:
            return reason
    return None


def _quantizes_a_moment(phase: Phase) -> bool:
    """Whether the first rank's shard of some trained parameter of the first block gets 8 bits."""
    shards = phase.layout.dp // 2 if phase.layout.sharding == "hsdp" else phase.layout.dp
    sizes = (
        math.ceil(row.shape[0] / shards) * math.prod(row.shape[1:])
        for name, row in phase.recipe.parameters.items()
        if row.trains and name.startswith("blocks.0.")
    )
    return any(size >= SMALLEST and size % BLOCK == 0 for size in sizes)
