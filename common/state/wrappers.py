"""What wrappers put into the names of a model's layers. It may change at a resume."""

from functools import lru_cache
from itertools import dropwhile

# The attributes under which torch.compile, recomputation and FSDP1 keep the layer that they wrap.
LAYER_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# Those of DDP and fleet, which wrap a whole model. Further in, a user's layer may have such a name.
MODEL_WRAPPERS = ("module", "_layers", "_layer")


@lru_cache(1 << 17)  # `check` asks for each name in each step
def plain_name(path: str, tensor: str = "") -> str:
    """Return the model's own name for a layer, or for a tensor of it."""
    parts = (part for part in path.split(".") if part and part not in LAYER_WRAPPERS)
    return ".".join([*dropwhile(MODEL_WRAPPERS.__contains__, parts), tensor]).rstrip(".")
