"""Hugging Face checkpoints: Transformers' names, shapes and configuration for our families."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sameloss.common.arrays import Array, Shape, Tensors
from sameloss.common.checkpoint.tensorfile import TensorFile
from sameloss.common.models import family_of, parameter_shapes
from sameloss.common.models.decoder import NORM_EPSILON
from sameloss.common.spec.phase import Load, Phase, Save
from sameloss.common.spec.recipe import Model

# What Transformers calls each of our layers. A block's layers are named within the block.
GPT2 = {
    "blocks": "transformer.h",
    "embed": "transformer.wte",
    "position": "transformer.wpe",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
BLOOM = {
    "blocks": "transformer.h",
    "embed": "transformer.word_embeddings",
    "embed_norm": "transformer.word_embeddings_layernorm",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "qkv": "self_attention.query_key_value",
    "out": "self_attention.dense",
    "mlp_norm": "post_attention_layernorm",
    "up": "mlp.dense_h_to_4h",
    "down": "mlp.dense_4h_to_h",
}
QWEN2 = {
    "blocks": "model.layers",
    "embed": "model.embed_tokens",
    "final_norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "qkv": "self_attn.{}_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
LAYERS = {"gpt": GPT2, "bloom": BLOOM, "qwen2": QWEN2}
CONFIG = "config.json"
PUBLISHED = ".published"  # beside the checkpoints, the folder from which a library's model starts


class Pair(NamedTuple):
    """Maps a tensor of Transformers to the `rows` of one of ours, perhaps transposed."""

    theirs: str
    ours: str
    rows: Array
    transposed: bool


def pairs(model: Model) -> Iterator[Pair]:
    """Each tensor of Transformers' class. Those that make up one of ours follow each other."""
    names = LAYERS[model.family]
    for ours, parameter in family_of(model).parameters.items():
        *path, kind = ours.split(".")
        theirs = ".".join([*(names.get(part, part) for part in path), kind])
        rows = np.arange(parameter.shape[0])
        if path[-1] == "qkv" and model.family != "bloom":  # BLOOM fuses by head, as we do
            by_head = rows.reshape(model.key_heads, -1, model.head_size)
            parts = [part.ravel() for part in np.split(by_head, [-2, -1], axis=1)]
            if model.family == "qwen2":
                for letter, part in zip("qkv", parts, strict=True):
                    yield Pair(theirs.format(letter), ours, part, False)
                continue
            rows = np.concatenate(parts)
        yield Pair(theirs, ours, rows, model.family == "gpt" and parameter.is_linear)


def shapes(model: Model) -> dict[str, Shape]:
    """The shape of each tensor of Transformers' class."""
    canonical, found = parameter_shapes(model), {}
    for theirs, ours, rows, transposed in pairs(model):
        shape = (len(rows), *canonical[ours][1:])
        found[theirs] = shape[::-1] if transposed else shape
    return found


def config(model: Model) -> dict[str, Any]:
    """The model's configuration. What it leaves out has Transformers' default."""
    own: dict[str, dict[str, Any]] = {
        "gpt": {"model_type": "gpt2", "n_positions": model.length},
        "bloom": {"model_type": "bloom"},
        "qwen2": {
            "model_type": "qwen2",
            "num_key_value_heads": model.key_heads,
            "intermediate_size": 4 * model.hidden,
            "rms_norm_eps": NORM_EPSILON,
        },
    }
    return own[model.family] | {
        "vocab_size": model.vocabulary,
        "hidden_size": model.hidden,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "tie_word_embeddings": model.tied,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def write_config(model: Model, folder: Path) -> None:
    (folder / CONFIG).write_text(json.dumps(config(model), indent=1) + "\n")


def files(folder: Path) -> list[TensorFile]:
    return [TensorFile(path) for path in sorted(folder.glob("*.safetensors"))]


def weights(folder: Path) -> Tensors:
    return {name: file[name] for file in files(folder) for name in file}


def is_used(phase: Phase) -> bool:
    """Whether the phase writes an export, or may load one that an earlier phase wrote."""
    savers = phase.chain if phase.has(Load) else (phase,)
    return any(isinstance(a, Save) and a.huggingface for each in savers for a in each.actions)


def obstacle(phase: Phase) -> str | None:
    """Why neither framework can export or import the phase's model, if it is asked to."""
    model = phase.recipe.model
    if not is_used(phase):
        return None
    if model.family not in LAYERS:
        return f"sameloss has Transformers' names for {', '.join(LAYERS)}, but not {model.family}"
    if model.lora:
        return "Transformers' classes have no place for a LoRA adapter"
    if model.queries_per_key > 1 and model.family != "qwen2":
        return f"Transformers' class for {model.family} has no grouped keys"
    return None
