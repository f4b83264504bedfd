"""Which layouts Transformers' own models can run in. This module imports no framework."""

from sameloss.common.spec.layout import Layout

NEEDS = (
    "accelerate",
    "transformers.distributed.checkpoint.save_optimizer_distributed",
    "torch.distributed.checkpoint._consolidate_hf_safetensors",  # came with the writer that it uses
)


def obstacle(layout: Layout) -> str | None:
    if layout.pp > 1:
        return "Transformers has no plan to train in a pipeline: under pp_size it returns no loss"
    if layout.sharding not in (None, "fsdp2"):
        return f"Transformers' own plans shard by fsdp2, and not by {layout.sharding}"
    return None
