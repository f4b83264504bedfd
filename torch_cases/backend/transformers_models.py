"""Builds our model families as Transformers' own classes, and converts weights both ways."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from sameloss.common.arrays import Array, Tensors
from sameloss.common.models import family_of, parameter_shapes
from sameloss.common.models.decoder import NORM_EPSILON
from sameloss.common.spec.recipe import Model

# What Transformers calls each of our layers. A block's layers are named within the block.
GPT2 = {
    "blocks": "transformer.h",
    "embed": "transformer.wte",
    "position": "transformer.wpe",
    "final_norm": "transformer.ln_f",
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
    "attention_norm": "input_layernorm",
    "qkv": "self_attn.{}_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
LAYERS = {"gpt": GPT2, "bloom": BLOOM, "qwen2": QWEN2}


class Pair(NamedTuple):
    """Maps a tensor of Transformers to the `rows` of one of ours, perhaps transposed."""

    theirs: str
    ours: str
    rows: Array
    transposed: bool


def counterpart(model: Model, weights: Tensors) -> Any:
    """Build the matching Transformers model, in evaluation mode and in the dtype of `weights`."""
    tensors = {name: torch.tensor(values) for name, values in to_theirs(model, weights).items()}
    network = transformers.AutoModelForCausalLM.from_config(_config(model))
    network.to(next(iter(tensors.values())).dtype)
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            parameter.copy_(tensors[name])
    return network.eval()


def to_theirs(model: Model, tensors: Tensors) -> Tensors:
    """Weights or their gradients, as Transformers names and lays them out."""
    return {
        theirs: tensors[ours][rows].T if transposed else tensors[ours][rows]
        for theirs, ours, rows, transposed in _pairs(model)
    }


def to_ours(model: Model, tensors: Mapping[str, Array]) -> Tensors:
    shapes = parameter_shapes(model)
    weights = {name: np.empty(shape, np.float32) for name, shape in shapes.items()}
    for theirs, ours, rows, transposed in _pairs(model):
        # Only the first rows, if their position table is longer than ours.
        weights[ours][rows] = (tensors[theirs].T if transposed else tensors[theirs])[: len(rows)]
    return weights


def _pairs(model: Model) -> Iterator[Pair]:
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


def _config(model: Model) -> Any:
    common = {
        "vocab_size": model.vocabulary,
        "hidden_size": model.hidden,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if model.family == "gpt":
        return transformers.GPT2Config(n_positions=model.length, **common)
    if model.family == "bloom":
        return transformers.BloomConfig(**common)
    return transformers.Qwen2Config(
        num_key_value_heads=model.key_heads,
        intermediate_size=4 * model.hidden,
        rms_norm_eps=NORM_EPSILON,
        **common,
    )
