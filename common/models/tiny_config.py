"""Makes a library's `config.json` tiny. Its sizes shrink, and every other setting stays.

A size must not shrink a setting out of sight. So each kind of layer is kept, grouped keys stay
grouped, and windows and context lengths shrink until they act on a short sequence.
"""

import json
import re
from collections.abc import Mapping
from itertools import cycle, islice
from typing import Any

from sameloss.common.models.table import Sizes

Config = dict[str, Any]

# What names code or a kernel to fetch, or describes the published weights.
LEFT_OUT = re.compile(
    r"_.*|auto_map|custom_pipelines|configuration_files|init_class|init_args|.*_implementation"
    r"|.*_plan|distributed_config|quantization_config|transformers_weights|(torch_)?dtype"
)
# Two runs cannot agree on these: masks and noise are random, a balancing loss depends on how the
# batch is split, and Transformers does not train the layers that predict further tokens.
SWITCHED_OFF = re.compile(
    r".*(dropout.*|pdrop|layerdrop|jitter.*)|output_router_logits|num_nextn_predict_layers"
)
SPECIAL_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id")

EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
AT_MOST_TWO = (
    *("num_experts_per_tok", "experts_per_token", "moe_k", "n_group"),
    # The periods at which a kind of layer repeats.
    *("sliding_window_pattern", "full_attention_interval", "decoder_sparse_step"),
    *("moe_layer_interval", "moe_layer_freq"),
)
FIRST_LAYERS = ("first_k_dense_replace", "max_window_layers", "moe_layer_start_index")
WINDOWS = ("sliding_window", "attention_chunk_size")
HEAD_SIZES = ("v_head_dim", "linear_key_head_dim", "linear_value_head_dim")
ROPE = ("rope_scaling", "rope_parameters")
CONTEXT, FIRST_CONTEXT = "max_position_embeddings", "original_max_position_embeddings"
# These scale only a sequence that is longer than the first context. The others scale every one.
SCALES_LONG_SEQUENCES = re.compile(r'"(longrope|su|dynamic)"')


def tiny(published: Config, defaults: Config, aliases: Mapping[str, str], model: Sizes) -> Config:
    """Shrink a configuration to the sizes of `model`, in the spelling that it was published in.

    `defaults` has the values that the library fills in. `aliases` gives the family's own key for
    a usual one, as `n_embd` for `hidden_size`.
    """
    kept = {key: value for key, value in published.items() if not LEFT_OUT.fullmatch(key)}
    given = defaults | kept
    given |= {usual: given[own] for usual, own in aliases.items() if own in given}
    sizes = _widths(given, model) | _experts(given, model) | _positions(given, model)
    changes = {key: size for key, size in sizes.items() if _is_count(given.get(key))}
    changes |= _layers(given, model) | _special_tokens(given, model)
    changes |= {k: _rope(given[k], given, sizes) for k in ROPE if isinstance(kept.get(k), dict)}
    changes |= {key: type(v)() for key, v in given.items() if SWITCHED_OFF.fullmatch(key) and v}
    own = {k if k in kept else aliases.get(k, k): v for k, v in changes.items() if v != given[k]}
    return kept | own


def differences(published: Config, shrunk: Config) -> list[str]:
    """Word each difference, as in `hidden_size 4096 to 64`."""
    return [
        *(line for key in shrunk for line in _changed(key, published.get(key, ...), shrunk[key])),
        *(f"{key} left out" for key in published if key not in shrunk),
    ]


def _changed(key: str, old: Any, new: Any) -> list[str]:
    if old == new:
        return []
    if isinstance(old, dict) and isinstance(new, dict):
        return [line for each in new for line in _changed(f"{key}.{each}", old[each], new[each])]
    before = "its default" if old is ... else json.dumps(old)
    if isinstance(old, list) and len(old) > 3:
        before = f"{len(old)} entries"
    return [f"{key} {before} to {json.dumps(new)}"]


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _widths(given: Config, model: Sizes) -> Config:
    heads, size = given.get("num_attention_heads"), model.head_size
    is_grouped = given.get("num_key_value_heads") != heads
    # Where only a part of each head is turned, as in DeepSeek's, `head_dim` may mean that part.
    is_turned_part = given.get("head_dim") == given.get("qk_rope_head_dim", ...)
    # In many families the heads together are wider or narrower than the hidden state.
    has_own_size = _is_count(given.get("head_dim")) and not is_turned_part
    is_apart = has_own_size and given["head_dim"] * heads != given["hidden_size"]
    return {
        "vocab_size": _vocabulary(model),
        "hidden_size": model.hidden // 2 if is_apart else model.hidden,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.key_heads if is_grouped else model.heads,
        "num_kv_heads": model.key_heads if given.get("num_kv_heads") != heads else model.heads,
        "linear_num_value_heads": model.heads,
        "linear_num_key_heads": model.key_heads,
        **dict.fromkeys(HEAD_SIZES, size),
        "head_dim": size // 2 if is_turned_part else size,
        **dict.fromkeys(("qk_rope_head_dim", "rotary_dim"), size // 2),
        "qk_nope_head_dim": size,
        "qk_head_dim": size + size // 2,
        "kv_lora_rank": size,
        "q_lora_rank": 2 * size,
        **dict.fromkeys(("intermediate_size", "ffn_dim", "n_inner"), 12 * model.heads),
        "moe_intermediate_size": 4 * model.heads,
        "shared_expert_intermediate_size": 6 * model.heads,
    }


def _vocabulary(model: Sizes) -> int:
    """Add rows for the special tokens, and round up so that TP splits the rows as it does heads."""
    return -(-(model.vocabulary + len(SPECIAL_TOKENS)) // model.heads) * model.heads


def _special_tokens(given: Config, model: Sizes) -> Config:
    """Put them behind the tokens of the data. The frameworks treat a padding row differently."""
    named = (key for key in SPECIAL_TOKENS if given.get(key) is not None)
    return {key: model.vocabulary + index for index, key in enumerate(named)}


def _experts(given: Config, model: Sizes) -> Config:
    sizes = {key: min(given[key], 2) for key in AT_MOST_TWO if _is_count(given.get(key))}
    groups = sizes.get("n_group", 1)
    sizes["topk_group"] = groups if given.get("topk_group") == given.get("n_group") else 1
    return sizes | dict.fromkeys(EXPERTS, model.experts * groups)


def _layers(given: Config, model: Sizes) -> Config:
    """Keep one layer of each kind. Lists with an entry for each layer tell the kinds apart."""
    count = given["num_hidden_layers"]
    lists = {key: each for key, each in given.items() if _is_per_layer(key, each, count)}
    kinds = list(dict.fromkeys(zip(*lists.values(), strict=True)))
    starts_otherwise = any(_is_count(given.get(k)) and given[k] < count for k in FIRST_LAYERS)
    layers = max(model.layers, len(kinds), 2 if starts_otherwise else 1)
    chosen = list(islice(cycle(kinds), layers))
    sizes: Config = {key: [kind[index] for kind in chosen] for index, key in enumerate(lists)}
    for key in FIRST_LAYERS:
        if _is_count(given.get(key)):
            sizes[key] = 1 if given[key] < count else layers
    if _is_count(given.get("moe_layer_end_index")):
        sizes["moe_layer_end_index"] = layers - 1
    if given.get("mlp_only_layers"):
        sizes["mlp_only_layers"] = [0]
    return sizes | {"num_hidden_layers": layers}


def _is_per_layer(key: str, value: object, count: int) -> bool:
    is_long_enough = isinstance(value, list) and len(value) == count
    return is_long_enough and "layer" in key and key != "mlp_only_layers"


def _positions(given: Config, model: Sizes) -> Config:
    context, length = given.get(CONTEXT) or 1, model.length
    scalings = _scalings(given)
    first = next((each[FIRST_CONTEXT] for each in (*scalings, given) if FIRST_CONTEXT in each), 0)
    # A longer one leaves frequencies in each band that `llama3` and `yarn` treat differently.
    shrunk = length // 2 if SCALES_LONG_SEQUENCES.search(json.dumps(scalings)) else 8 * length
    # Some scalings take their factor from the ratio of the two contexts.
    whole = shrunk * context // (first or context)
    windows = {
        key: length // 4 if given[key] < context else whole
        for key in WINDOWS
        if _is_count(given.get(key))
    }
    return windows | {CONTEXT: whole, FIRST_CONTEXT: shrunk, "initial_context_length": shrunk}


def _scalings(given: Config) -> list[Config]:
    """RoPE's settings. Some families have one set for each kind of layer."""
    outer = [given[key] for key in ROPE if isinstance(given.get(key), dict)]
    return outer + [each for held in outer for each in held.values() if isinstance(each, dict)]


def _rope(scaling: Config, given: Config, sizes: Config) -> Config:
    shrunk = dict(scaling)
    for key, value in scaling.items():
        if key == FIRST_CONTEXT:
            shrunk[key] = sizes[key]
        elif isinstance(value, dict):
            shrunk[key] = _rope(value, given, sizes)
        elif isinstance(value, list):  # one factor for each of a head's frequencies
            head = given.get("head_dim") or given["hidden_size"] // given["num_attention_heads"]
            count = len(value) * sizes["head_dim"] // head
            shrunk[key] = [value[index * len(value) // count] for index in range(count)]
    return shrunk
