"""What a model's files say about its framework, and about the way in which its matrices lie."""

import re
from collections.abc import Iterable
from pathlib import Path

from sameloss.common.checkpoint.conversion.candidates import Candidate
from sameloss.common.checkpoint.formats import safetensors
from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.checkpoint.formats.views import View

TORCH, PADDLE, UNKNOWN = "torch", "paddle", ""
WRITERS = {"torch.save": TORCH, "dcp": TORCH, "shards": TORCH, "flex": PADDLE, "paddle": PADDLE}
FORMATS = {"pt": TORCH, "pd": PADDLE, "paddle": PADDLE}  # in the metadata of safetensors
PADDLES_CONFIG = re.compile(r"config/paddle(formers|nlp)_version")
# Paddle names a parameter after the class of its layer.
PADDLE_LAYERS = {
    re.compile(r"((column|row)_(sequence_)?parallel_)?linear_\d+\.w_\d+"): True,
    re.compile(r"(vocab_parallel_)?embedding_\d+\.w_\d+"): False,
}
PADDLE_BUFFERS = {"_mean": "running_mean", "_variance": "running_var"}
# The models of Transformers that have its `Conv1D`, and their names for it.
CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)\.weight$")
# In paddleformers' language models, these are linear layers, and those have a row for each token.
PROJECTIONS = re.compile(r"_proj\.weight$")
TABLES = re.compile(r"(^|\.)(embed_tokens|lm_head)\.weight$")


def file_of(entries: Iterable[str], contents: Contents) -> Path | None:
    """The file in which the first of these lies."""
    tensors = filter(None, map(contents.tensors.get, entries))
    arrays = (shard.array for tensor in tensors for shard in tensor.shards)
    return next((each.extent.path for each in arrays if isinstance(each, View)), None)


def framework_of(model: Candidate, contents: Contents) -> str:
    if not (path := file_of(model.entries.values(), contents)):
        return UNKNOWN
    kind = contents.files.get(path, "").partition(" ")[0]
    if kind == "safetensors":
        own = safetensors.read_views(path)[1].get("format")
        is_paddles = own == "np" and any(map(PADDLES_CONFIG.fullmatch, contents.values))
        return PADDLE if is_paddles else FORMATS.get(str(own), UNKNOWN)
    has_own_names = any(name in contents.paddle_names for name in model.entries.values())
    return PADDLE if has_own_names or path.suffix.startswith(".pd") else WRITERS.get(kind, UNKNOWN)


def keeps_the_order(model: Candidate, contents: Contents) -> bool:
    """Whether the weights are listed in the model's own order. Other formats sort them."""
    path = file_of(model.entries.values(), contents)
    return bool(path and contents.files.get(path, "").startswith("torch.save"))


def is_in_out(name: str, entry: str, framework: str, contents: Contents) -> bool | None:
    """Whether a matrix lies as [in, out], or None if the files do not say."""
    own = contents.paddle_names.get(entry, "")
    if layers := [how for layer, how in PADDLE_LAYERS.items() if layer.fullmatch(own)]:
        return layers[0]
    model_type = contents.values.get("config/model_type")
    if not (framework and model_type) or "config/auto_map." in contents.containers:
        return None  # only the libraries' own classes are known
    if framework == TORCH:
        if CONV1D.search(name):  # such a model may also be inside another
            return True if model_type in CONV1D_MODELS else None
        return False
    table = tuple(contents.values.get(f"config/{key}_size") for key in ("vocab", "hidden"))
    shape = contents.tensors[entry].shape
    if TABLES.search(name) and shape != shape[::-1] and table in (shape, shape[::-1]):
        return shape != table
    return True if PROJECTIONS.search(name) else None


def neutral_name(name: str, model: Candidate, contents: Contents) -> str:
    """Give Torch's names to the tensors of Paddle's batch norms and instance norms."""
    layer, dot, own = name.rpartition(".")
    if own in PADDLE_BUFFERS and all(layer + dot + n in model.entries for n in PADDLE_BUFFERS):
        return layer + dot + PADDLE_BUFFERS[own]
    is_norm = contents.paddle_names.get(model.entries[name], "").startswith("instance_norm")
    return f"{layer}{dot}weight" if own == "scale" and is_norm else name
