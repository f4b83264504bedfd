"""Finds the models that are whole as files, but that a load would fail on or get wrong."""

import re
from pathlib import Path

from sameloss.common.checkpoint.formats.contents import Contents, Placeholder
from sameloss.common.checkpoint.inspection import kinds, names
from sameloss.common.wording import abridged

MATRIX = re.compile(r"(^|[._/])weight(_[ih]h\w*)?$|\.w_\d+$")
MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module")
MODEL_SUFFIXES = (".safetensors", ".pdparams", ".ckpt")
# Where ZeRO 3 and FSDP keep the values of the parameters that they have emptied, until a join.
FLAT = re.compile(r"fp32_flat_groups|flat_param")
MODEL_SETTINGS = ("config/architectures", "config/model_type", "adapter_config/peft_type")


def lacking_values(path: Path, contents: Contents) -> str | None:
    """Why the model in one file, index or sharded folder has no usable weights, if it has none."""
    is_settings = set(contents.files.values()) == {"json"}
    if names.is_one_ranks(path) or is_settings or names.OPTIMIZER.search(path.name):
        return None
    values = contents.values.items()
    placeholders = [n for n, v in values if isinstance(v, Placeholder) and kinds.may_be_weight(n)]
    if placeholders:
        first = contents.values[placeholders[0]]
        return f"{path} has no values for {abridged(placeholders)}: {first}"
    shapes = {n: t.shape for n, t in contents.tensors.items() if kinds.may_be_weight(n)}
    if not shapes:
        return f"{path} holds no weights" if _claims_a_model(path, contents) else None
    emptied = [name for name, shape in shapes.items() if shape == (0,)]
    if any(len(shape) > 1 for shape in shapes.values()) or not _claims_a_model(path, contents):
        emptied = list(filter(MATRIX.search, emptied))
    if emptied:
        return f"{path} has the shape [0] for {abridged(emptied)}: it was saved without gathering"
    return None


def has_flat_weights(contents: Contents) -> bool:
    """Whether something here holds the values that the model's own file lacks."""
    return any(FLAT.search(name) and each.size for name, each in contents.tensors.items())


def describes_a_model(contents: Contents) -> bool:
    return any(name in contents.values for name in MODEL_SETTINGS)


def conflicts_in(index: Path, contents: Contents) -> list[str]:
    """Report shards that disagree, since a loader takes whichever copy it reads last."""
    if not contents.conflicts or names.OPTIMIZER.search(index.name):
        return []
    return [f"the shards of {index} disagree: {abridged(contents.conflicts, joint=', and')}"]


def stale_beside(index: Path, sharded: Contents, single: Path, whole: Contents) -> list[str]:
    """Report a single file that differs from its index: Transformers loads only that file."""
    is_copy = sharded.tensors.keys() == whole.tensors.keys() and all(
        each.has_same_bits(whole.tensors[name]) for name, each in sharded.tensors.items()
    )
    if is_copy or names.OPTIMIZER.search(index.name):
        return []
    return [f"{single} and {index.name} hold different weights, so one of them is stale"]


def _claims_a_model(path: Path, contents: Contents) -> bool:
    if any(key in MODEL_KEYS for key in contents.empty_mappings):
        return True
    if names.OTHER_STATE.search(path.name):
        return False
    if names.MODEL.search(path.name):
        return True
    # Such a name fits an optimizer's file too, but not a file with nothing in it.
    is_saved_state = path.suffix.lower() in MODEL_SUFFIXES or names.CHOSEN.search(path.name)
    has_values = any(not name.startswith("__metadata__.") for name in contents.values)
    return bool(is_saved_state) and not (contents.tensors or has_values)
