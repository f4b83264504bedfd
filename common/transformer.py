"""The tiny transformer's parameters and constant tables, under canonical names.

Matrices are [out, in]. The rows of the fused QKV go by key head: its queries, its key, its
value. So any contiguous share of whole key heads is a valid tensor-parallel shard.
"""

import math

import numpy as np

from sameloss.common.arrays import Array, Shape, Tensors, generator
from sameloss.common.spec.recipe import Model

EMBEDDING = "embed.weight"
NORM_EPSILON = 1e-5
ROTARY_BASE = 10_000.0
MASKED = -1e4  # fits fp16, and is exactly zero after a softmax even in float64


def linear_layers(model: Model) -> dict[str, tuple[int, int, bool]]:
    """A block's linear layers: inputs, outputs, and whether there is a bias."""
    hidden, biased = model.hidden, model.family != "qwen2"
    layers = {
        "qkv": (hidden, (model.heads + 2 * model.key_heads) * model.head_size, True),
        "out": (hidden, hidden, biased),
        "up": (hidden, 4 * hidden, biased),
        "down": (4 * hidden, hidden, biased),
    }
    if model.family == "qwen2":
        layers["gate"] = layers["up"]
    return layers


def splits_inputs(layer: str) -> bool:
    """Whether tensor parallelism splits this linear layer's inputs, not its outputs."""
    return layer in ("out", "down")


def is_linear_weight(name: str) -> bool:
    return name.startswith("blocks.") and not name.endswith((".bias", "norm.weight"))


def parameter_shapes(model: Model) -> dict[str, Shape]:
    """Every parameter, in the order of the forward pass."""
    shapes: dict[str, Shape] = {EMBEDDING: (model.vocabulary, model.hidden)}

    def add_norm(name: str) -> None:
        shapes[f"{name}.weight"] = (model.hidden,)
        if model.family != "qwen2":
            shapes[f"{name}.bias"] = (model.hidden,)

    if model.family == "gpt":
        shapes["position.weight"] = (model.length, model.hidden)
    if model.family == "bloom":
        add_norm("embed_norm")
    for number in range(model.layers):
        for layer, (inputs, outputs, biased) in linear_layers(model).items():
            if layer in ("qkv", "up"):
                add_norm(f"blocks.{number}.{'attention' if layer == 'qkv' else 'mlp'}_norm")
            shapes[f"blocks.{number}.{layer}.weight"] = (outputs, inputs)
            if biased:
                shapes[f"blocks.{number}.{layer}.bias"] = (outputs,)
    add_norm("final_norm")
    return shapes


def parameter_count(model: Model) -> int:
    return sum(math.prod(shape) for shape in parameter_shapes(model).values())


def initial_weights(model: Model, seed: int) -> Tensors:
    """No tensor starts as zeros or ones, so one that is swapped or dropped shows at once."""
    weights, random = {}, generator(seed, "weights")
    for name, shape in parameter_shapes(model).items():
        spread = shape[1] ** -0.5 if len(shape) == 2 else 0.1
        centre = 1.0 if name.endswith("norm.weight") else 0.0
        weights[name] = random.normal(centre, spread, shape).astype(np.float32)
    return weights


def alibi_slopes(heads: int) -> Array:
    """A geometric series; heads beyond a power of two take the values in between."""
    power = 2 ** int(math.log2(heads))
    exponents = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    return np.asarray(2.0 ** (-8.0 * exponents / power))


def attention_bias(model: Model) -> Array:
    """What is added to the scores, as [key head, query of that key, length, length]."""
    steps = np.arange(model.length)
    distance = steps[:, None] - steps[None, :]
    slopes = alibi_slopes(model.heads) if model.family == "bloom" else np.zeros(model.heads)
    bias = np.where(distance < 0, MASKED, -slopes[:, None, None] * distance)
    return bias.reshape(model.key_heads, model.queries_per_key, model.length, model.length)


def rotary_angles(model: Model) -> Array:
    """The angle by position and channel. Channel i pairs with channel i + head_size / 2."""
    rates = ROTARY_BASE ** (-np.arange(0, model.head_size, 2) / model.head_size)
    return np.outer(np.arange(model.length), np.concatenate([rates, rates]))
