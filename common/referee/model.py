"""The transformer's forward pass in plain NumPy, which `autograd` differentiates."""

import functools
import math
from typing import Any

import autograd.numpy as np
import numpy
from autograd.extend import defvjp, primitive
from autograd.tracer import getval

from sameloss.common import transformer
from sameloss.common.arrays import Array, Tensors
from sameloss.common.data import Batch
from sameloss.common.spec.recipe import Model


@functools.cache
def _type_of(precision: str) -> Any:
    if precision == "bf16":
        import ml_dtypes  # it takes up to a second, and few recipes need it

        return ml_dtypes.bfloat16
    return {"fp64": numpy.float64, "fp32": numpy.float32, "fp16": numpy.float16}[precision]


def _round(values: Array, precision: str) -> Array:
    wide = numpy.float64 if precision == "fp64" else numpy.float32
    return values.astype(_type_of(precision), copy=False).astype(wide, copy=False)


# Like a real kernel, each operation computes wide and stores narrow, on the way back too.
_stored = primitive(_round)
defvjp(_stored, lambda _result, _values, precision: lambda grad: _round(grad, precision))


class Network:
    """Values here are NumPy arrays or autograd's boxes around them, hence `Any`."""

    def __init__(self, model: Model, weights: Tensors, precision: str) -> None:
        self.model, self.precision = model, precision
        self.weights = {name: self._store(weights[name]) for name in weights}

    def loss(self, batch: Batch) -> Any:
        return cross_entropy(self.logits(batch), batch.labels)

    def logits(self, batch: Batch) -> Any:
        length = batch.tokens.shape[1]
        positions = numpy.arange(length)[None] if batch.positions is None else batch.positions
        bias = transformer.attention_bias(self.model)[None, ..., :length, :length]
        if batch.mask is not None:
            hidden_keys = (1 - batch.mask)[:, None, None, None, :] * (1 - numpy.eye(length))
            bias = bias + transformer.MASKED * hidden_keys
        bias = _round(bias, self.precision)

        table = self.weights[transformer.EMBEDDING]
        x = table[batch.tokens]
        if self.model.family == "gpt":
            x = self._store(x + self.weights["position.weight"][positions])
        if self.model.family == "bloom":
            x = self._norm("embed_norm", x)
        for number in range(self.model.layers):
            x = self._store(x + self._attention(f"blocks.{number}", x, positions, bias))
            x = self._store(x + self._mlp(f"blocks.{number}", x))
        return self._store(self._project(self._norm("final_norm", x), table))

    def _attention(self, block: str, x: Any, positions: Array, bias: Array) -> Any:
        model, (rows, length, _) = self.model, x.shape
        fused = self._linear(f"{block}.qkv", self._norm(f"{block}.attention_norm", x))
        fused = np.reshape(fused, (rows, length, model.key_heads, -1, model.head_size))
        fused = np.transpose(fused, (0, 2, 3, 1, 4))
        query, key, value = fused[:, :, :-2], fused[:, :, -2:-1], fused[:, :, -1:]
        if model.family == "qwen2":
            query, key = self._rotate(query, positions), self._rotate(key, positions)
        scores = self._store(query @ np.swapaxes(key, -1, -2) / math.sqrt(model.head_size) + bias)
        odds = np.exp(scores - getval(scores).max(-1, keepdims=True))
        mixed = self._store(self._store(odds / np.sum(odds, -1, keepdims=True)) @ value)
        mixed = np.reshape(np.transpose(mixed, (0, 3, 1, 2, 4)), x.shape)
        return self._linear(f"{block}.out", mixed)

    def _rotate(self, x: Any, positions: Array) -> Any:
        angles = transformer.rotary_angles(self.model)[positions][:, None, None]
        cos, sin = (_round(f(angles), self.precision) for f in (numpy.cos, numpy.sin))
        half = self.model.head_size // 2
        return self._store(x * cos + np.concatenate([-x[..., half:], x[..., :half]], -1) * sin)

    def _mlp(self, block: str, x: Any) -> Any:
        x = self._norm(f"{block}.mlp_norm", x)
        up = self._linear(f"{block}.up", x)
        if self.model.family == "qwen2":
            gate = self._linear(f"{block}.gate", x)
            active = up * gate * (1 + np.tanh(gate / 2)) / 2
        else:
            active = up * (1 + np.tanh(math.sqrt(2 / math.pi) * (up + 0.044715 * up * up * up))) / 2
        return self._linear(f"{block}.down", self._store(active))

    def _norm(self, name: str, x: Any) -> Any:
        size = self.model.hidden
        if self.model.family != "qwen2":
            x = x - np.sum(x, -1, keepdims=True) / size
        x = x / np.sqrt(np.sum(x * x, -1, keepdims=True) / size + transformer.NORM_EPSILON)
        return self._store(x * self.weights[f"{name}.weight"] + self.weights.get(f"{name}.bias", 0))

    def _linear(self, name: str, x: Any) -> Any:
        product = self._project(x, self.weights[f"{name}.weight"])
        return self._store(product + self.weights.get(f"{name}.bias", 0))

    def _project(self, x: Any, matrix: Any) -> Any:
        return np.reshape(np.reshape(x, (-1, x.shape[-1])) @ matrix.T, (*x.shape[:-1], -1))

    def _store(self, values: Any) -> Any:
        if self.precision == "fp64" and values.dtype == numpy.float64:
            return values  # nothing to round, so spare autograd the step
        return _stored(values, self.precision)


def cross_entropy(logits: Any, labels: Array) -> Any:
    return np.sum(token_losses(logits, labels)) / labels.size


def token_losses(logits: Any, labels: Array) -> Any:
    flat = np.reshape(logits, (labels.size, -1))
    flat = flat - getval(flat).max(-1, keepdims=True)
    picked = flat[numpy.arange(labels.size), labels.ravel()]
    return np.log(np.sum(np.exp(flat), -1)) - picked
