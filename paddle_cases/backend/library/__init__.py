"""Which layouts paddleformers' own models can run in. This module imports no framework."""

from sameloss.common.spec.layout import Layout

NEEDS = ("paddle.nn.Layer.sharded_state_dict", "paddle.nn.Layer.full")
WORKAROUNDS = (
    "deepseek_pipe_takes_a_batch",
    "deepseek_takes_unscaled_rope",
    "fused_weights_reshard",
    "no_token_is_padding_by_default",
    "pipe_attention_is_causal",
    "pipe_finds_its_layers",
    "stage1_reduces_a_transposed_gradient",
    "tied_moments_load_into_a_pipeline",
)


def obstacle(layout: Layout) -> str | None:
    if layout.ep > 1:
        return "paddleformers has no plan to split experts without PaddleFleet"
    if layout.sharding not in (None, "stage1"):
        return f"paddleformers' models are sharded by stage1 here, and not by {layout.sharding}"
    return None
