"""What a drawn scenario may vary. A set of choices names the features that are not the plainest."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sameloss.common.models import FAMILIES
from sameloss.common.models.published import BY_TYPE
from sameloss.suite.backend import FRAMEWORKS, backend_for

Choices = Mapping[str, Any]
THEN = "then_"  # starts a feature of the resumed phase, which by default is as in the first


class Feature(NamedTuple):
    chance: float  # that it is drawn with another value than the first
    values: tuple[Any, ...]  # the plainest first


def _of_backends(table: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(n for f in FRAMEWORKS for n in getattr(backend_for(f), table)))


_SWITCH = (False, True)
_LAYOUT = {
    "tp": Feature(0.35, (1, 2, 3)),
    "pp": Feature(0.4, (1, 2, 3)),
    "dp": Feature(0.55, (1, 2, 3, 4)),
    "ep": Feature(0.7, (1, 2, 3, 4)),
    "cp": Feature(0.12, (1, 2)),
    "sp": Feature(0.35, _SWITCH),
    "schedule": Feature(0.6, _of_backends("schedules")),
    "sharding": Feature(0.8, (None, *_of_backends("shardings"))),
    "auto": Feature(0.08, _SWITCH),
}
LAYOUT = tuple(_LAYOUT)
_IMPLEMENTATIONS = ("default", "loop", "foreach", "fused")
# Each ends in a block's last weight or has adapters, so that every stage of a pipeline trains.
_TRAINED = ("*", "blocks.*", "*.lora_*", "*.weight", "*norm*")

# They are drawn in this order, so each comes after those that it depends on.
FEATURES: dict[str, Feature] = {
    "published": Feature(0.1, (None, *BY_TYPE)),  # a model of Transformers, in place of ours
    "family": Feature(0.7, tuple(FAMILIES)),
    **_LAYOUT,
    "layers": Feature(0.3, (1, 2, 3, 5)),
    "heads": Feature(0.4, (2, 1, 3, 4)),
    "head_size": Feature(0.3, (8, 4, 5, 6)),
    "queries_per_key": Feature(0.2, (1, 2, 3)),
    "vocabulary": Feature(0.5, (48, 67, 13, 7)),
    "length": Feature(0.3, (8, 4, 5, 7)),
    "experts": Feature(0.4, (4, 3, 6)),
    "router": Feature(0.3, ("random", "idle", "tied")),
    "tied": Feature(0.3, (True, False)),
    "lora": Feature(0.15, (0, 1, 3)),
    "trained": Feature(0.2, _TRAINED),
    "batch": Feature(0.4, (4, 1, 3, 6, 12)),
    "micro_batch": Feature(0.4, (2, 1, 3)),
    "irregular": Feature(0.15, _SWITCH),
    "uneven_labels": Feature(0.3, _SWITCH),
    "packed": Feature(0.2, _SWITCH),
    "precision": Feature(0.3, ("fp32", "bf16", "fp16")),
    "weight_decay": Feature(0.4, (0.1, 0.0)),
    "optimizer": Feature(0.5, ("adamw", "sgd", "momentum", "adam", "lamb", "muon")),
    "implementation": Feature(0.25, _IMPLEMENTATIONS),
    "decay_vectors": Feature(0.15, _SWITCH),
    "rates": Feature(0.4, ("cosine", "step", "piecewise")),
    "clip": Feature(0.6, (None, 0.5)),
    "average": Feature(0.15, (None, 0.75)),
    "recompute": Feature(0.2, _SWITCH),
    "loss_parallel": Feature(0.3, _SWITCH),
    "compile": Feature(0.04, _SWITCH),  # it takes far longer than the others
    "resume": Feature(1.0, (None, "native", "portable", "weights", "huggingface")),
    "float8": Feature(0.25, (None, "tensorwise", "rowwise")),  # few layouts can take these two
    "state_bits": Feature(0.7, (32, 8)),
    "save_at": Feature(0.6, (1, 0, 2, 3)),
    "reshardable": Feature(0.25, (True, False)),
    "background": Feature(0.15, _SWITCH),
    "evaluate": Feature(0.2, _SWITCH),
    "kill": Feature(0.1, (None, "now", "shards", "manifest", "latest")),
    "twice": Feature(0.1, _SWITCH),
    "other_framework": Feature(0.4, _SWITCH),
    **{THEN + name: Feature(0.2, (..., *each.values)) for name, each in _LAYOUT.items()},
    THEN + "trained": Feature(0.08, (..., *_TRAINED)),
    THEN + "implementation": Feature(0.08, (..., *_IMPLEMENTATIONS)),
    THEN + "recompute": Feature(0.08, (..., *_SWITCH)),
    "dropout": Feature(0.6, (None, "blocks", "attention")),
    "workers": Feature(0.1, (0, 2)),
    "seed": Feature(1.0, tuple(range(1000))),
}


def completed(choices: Choices) -> dict[str, Any]:
    """Fill in the plainest value of each feature that was not chosen."""
    return {name: each.values[0] for name, each in FEATURES.items()} | dict(choices)


def describe(choices: Choices) -> str:
    """Word the choices, as in "paddle, dp=2, sharding=stage3"."""
    shown = (n if v is True else f"{n}={v}" for n, v in choices.items() if n != "framework")
    return ", ".join([choices["framework"], *shown])
