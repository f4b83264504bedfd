"""Frozen parameters: in mixed precision, and at a resume that freezes or thaws some."""

from typing import NamedTuple

from paddle import nn

from sameloss.common.spec.recipe import Recipe


def keep_unrounded(layers: nn.Layer, dtype: str) -> None:
    """Put frozen parameters back in fp32, as they have no master. Autocast rounds each use."""
    for parameter in layers.parameters():
        if not parameter.trainable:
            parameter.astype("float32")._share_underline_tensor_to(parameter)
    for layer in layers.sublayers():
        bias = getattr(layer, "bias", None)
        if bias is not None and not bias.trainable:  # adding it gives fp32
            layer.register_forward_post_hook(lambda _, __, output: output.astype(dtype))


class Change(NamedTuple):
    """The parameters, by name, that a run trains and its checkpoint did not, or the reverse."""

    thawed: frozenset[str]
    # In mixed precision, those whose fp32 values go into a master or come out of one.
    recast: frozenset[str]

    @classmethod
    def between(cls, saved: Recipe, now: Recipe) -> "Change":
        before, after = (
            frozenset(name for name, row in recipe.parameters.items() if row.trains)
            for recipe in (saved, now)
        )
        has_masters = "fp32" not in (saved.precision, now.precision)
        return cls(after - before, before ^ after if has_masters else frozenset())
