"""Works out how a language model's weight was split, from its whole shape in config.json."""

import re

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint.adapters.fleet.records import Records
from sameloss.common.checkpoint.mapping.storage import Split

_LAYER = re.compile(r"(?:^|\.)layers\.\d+\.(?:self_attn|mlp)\.(\w+)\.(weight|bias)$")
_TABLE = re.compile(r"(?:^|\.)(embed_tokens|word_embeddings|lm_head)\.weight$")
# These group their fused QKV by key head, so a rank's columns are one run of the whole.
GROUPED = re.compile(r"(ernie4_5|qwen2|qwen3)(_moe)?|gemma3_text|glm4_moe")


def split_of(records: Records, name: str, piece: Shape, tp: int, is_exported: bool) -> Split | None:
    """An exported matrix may be transposed. Only one way to cut it may give the piece's shape."""
    hidden, is_formers = records.size("hidden_size"), "paddleformers_version" in records.config
    blocks: tuple[int, ...] = (1,)
    if table := _TABLE.search(name):
        whole: Shape = records.size("vocab_size"), hidden
        # PaddleNLP's heads are [hidden, vocabulary], unless they are tied.
        may_be_turned, axis = table[1] == "lm_head" and not is_formers, 0
    elif (layer := _LAYER.search(name)) and (found := _projection(records, layer[1])):
        width, axis, blocks = found
        whole = (hidden, width) if axis else (width, hidden)
        may_be_turned = is_exported
        if layer[2] == "bias":
            return Split(0, blocks) if axis and piece == _cut((width,), 0, tp) else None
    else:
        return None
    ways = [(whole, axis), (whole[::-1], 1 - axis)] if may_be_turned else [(whole, axis)]
    fitting = [axis for shape, axis in ways if _cut(shape, axis, tp) == piece]
    return Split(fitting[0], blocks) if len(fitting) == 1 else None


def _projection(records: Records, name: str) -> tuple[int, int, tuple[int, ...]] | None:
    """Its whole width, the axis of that in [in, out], and the shares of what is fused in it."""
    heads, inner = records.size("num_attention_heads"), records.size("intermediate_size")
    if not heads:
        return None
    head = records.size("head_dim") or records.size("hidden_size") // heads
    query, key = heads * head, (records.size("num_key_value_heads") or heads) * head
    known: dict[str, tuple[int, int, tuple[int, ...]]] = {
        "q_proj": (query, 1, (1,)),
        "k_proj": (key, 1, (1,)),
        "v_proj": (key, 1, (1,)),
        "o_proj": (query, 0, (1,)),
        "gate_proj": (inner, 1, (1,)),
        "up_proj": (inner, 1, (1,)),
        "down_proj": (inner, 0, (1,)),
        "gate_up_fused_proj": (2 * inner, 1, (1, 1)),  # PaddleNLP's
    }
    if "paddleformers_version" in records.config:
        known["up_gate_proj"] = known["gate_up_proj"] = known["gate_up_fused_proj"]
        if GROUPED.fullmatch(family := str(records.config.get("model_type"))):
            known["qkv_proj"] = query + 2 * key, 1, (1,)
        elif family == "phi3":
            known["qkv_proj"] = query + 2 * key, 1, (query, key, key)
    return known.get(name)


def _cut(whole: Shape, axis: int, count: int) -> Shape | None:
    if not all(whole) or whole[axis] % count:
        return None
    return (*whole[:axis], whole[axis] // count, *whole[axis + 1 :])
