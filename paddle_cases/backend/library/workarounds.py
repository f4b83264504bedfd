"""Workarounds for bugs that paddleformers' models meet. Each names the case of its bug."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import paddle
from paddle import Tensor

from sameloss.common.spec.layout import Layout
from sameloss.suite.worker.workarounds import use

# A statement that fills a fused weight whose order depends on the number of TP ranks.
FUSING = re.compile(r"->\s*([^\s,]+)\s*,\s*(fused_(?:ffn|qkv_old)\b.*)")


def leave_padding_unset(config: Any, written: Mapping[str, Any]) -> None:
    """Drop a padding token that the file does not name, since its embedding would read as zeros."""
    is_added = "pad_token_id" not in written and config.pad_token_id is not None
    if is_added and use("no_token_is_padding_by_default"):
        config.pad_token_id = None


def give_rope_a_factor(config: Any) -> None:
    """Add a factor that scales nothing. DeepSeek-V3 reads one even where RoPE is not scaled."""
    is_hit = config.model_type == "deepseek_v3" and "factor" not in config.rope_parameters
    if is_hit and use("deepseek_takes_unscaled_rope"):
        config.rope_parameters["factor"] = 1.0


def name_the_pipes_layers(config: Any, pipe: Any) -> None:
    """Cut the stages by a name that the layers have. A pipeline renames most families' class."""
    name = getattr(pipe._decoder_layer_pipe_cls, "__name__", "DecoderLayerPipe")
    kind, _, pattern = str(getattr(config, "pp_seg_method", "")).partition(":")
    if kind == "layer" and not re.search(pattern, name) and use("pipe_finds_its_layers"):
        config.pp_seg_method = "layer:DecoderLayer|EmptyLayer"


def with_causal_mask(tokens: Tensor) -> Any:
    """Add a mask to a pipeline's input. Without one, each token attends to later ones too."""
    if not use("pipe_attention_is_causal"):
        return tokens
    rows, length = tokens.shape  # for each key, the query from which on it is hidden again
    return tokens, paddle.full([rows, 1, length, 1], length, "int32")


def for_the_pipes_loss(labels: Tensor, family: str) -> Any:
    """Put the labels in a tuple for DeepSeek-V3, which takes the first item of what it gets."""
    return (labels,) if family == "deepseek_v3" and use("deepseek_pipe_takes_a_batch") else labels


def make_gradients_contiguous(parameters: Iterable[Tensor]) -> None:
    """Copy the gradient of a weight that is used transposed, which stage 1 cannot reduce."""

    def contiguous(gradient: Tensor) -> Tensor:
        is_hit = not gradient.is_contiguous() and use("stage1_reduces_a_transposed_gradient")
        return gradient.contiguous() if is_hit else gradient

    for parameter in parameters:
        parameter.register_hook(contiguous)


def fusing_again(model: Any, saved: Layout, layout: Layout) -> list[str]:
    """Flex's statements that put fused weights in order for another number of TP ranks.

    A family has them only for its load from Hugging Face's files, so they are taken from there.
    """
    if saved.tp == layout.tp:
        return []
    found = map(FUSING.search, model._gen_aoa_config(model.config)["aoa_statements"])
    statements = [f"{each[1]} -> {each[1]}, {each[2]}" for each in found if each]
    return statements if statements and use("fused_weights_reshard") else []


def naming_tied_moments(model: Any, saved: Layout, layout: Layout) -> list[str]:
    """Flex's statement that gives a first stage the tied table's moments, saved as the head's."""
    is_hit = model.config.tie_word_embeddings and saved.pp == 1 < layout.pp
    if is_hit and use("tied_moments_load_into_a_pipeline"):
        return ["lm_head.weight -> model.embed_tokens.weight"]
    return []
