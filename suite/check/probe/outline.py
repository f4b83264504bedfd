"""Names a rank's layers and tensors as the whole model has them, in their neutral arrangement."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sameloss.common.state.dtypes import dtype_of
from sameloss.common.state.keys import Role
from sameloss.common.state.regions import Region
from sameloss.common.state.wrappers import plain_name
from sameloss.suite.check.probe.trace import Tensor
from sameloss.suite.live.holdings import Held, Holdings
from sameloss.suite.live.protocol import Part

SHARDED = "is sharded"  # no obstacle, if an adapter places the shards


class Form(NamedTuple):
    """How a live tensor becomes those of a trace."""

    names: list[str]  # of its equal runs of rows
    shape: tuple[int, ...]  # neutral, of all of them
    transposed: bool
    is_buffer: bool


@dataclass
class Outline:
    obstacle: str = ""  # why nothing can be traced
    layers: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    forms: dict[str, Form] = field(default_factory=dict)  # by the full name of the key


def outline_of(holdings: Holdings) -> Outline:
    reader, found = holdings.reader, Outline()
    held = holdings.weights(Role.PARAMETER, Role.BUFFER)
    parts = {each.key: _placed(each) for each in held if each.part.layer is not None}
    names = _layer_names(holdings, list(parts.values()))
    for _, layers in holdings.models:
        found.layers |= {names[id(each)]: each for each in layers.values() if id(each) in names}
    users = _users(holdings)
    for key, part in parts.items():
        obstacle, dtype = reader.tensors.obstacle(part.owner), dtype_of(part.owner)
        if part.region is None:
            obstacle = obstacle or "is split in a way that no adapter knows"
        elif obstacle == SHARDED:
            obstacle = None
        if obstacle or dtype.startswith("float8"):
            return Outline(f"has a tensor that {obstacle or 'is in float8'} ({key.full_name})")
        own = key.name.rpartition(".")[2]
        form = found.forms[key.full_name] = _form(holdings, part, part.layer, own, key.full_name)
        uses = [(part.layer, form)]
        for layer, name in users.get(id(part.owner), ())[1:]:  # a tied tensor has more names
            full = _below(names[id(layer)], name) if id(layer) in names else key.full_name
            uses.append((layer, _form(holdings, part, layer, name, full)))
        is_trained = not form.is_buffer and reader.tensors.needs_gradient(part.owner)
        shape = [form.shape[0] // max(len(form.names), 1), *form.shape[1:]] if form.shape else []
        for layer, use in uses:
            for name, first in zip(use.names, form.names, strict=False):
                at = names.get(id(layer), "")
                tensor = Tensor(shape, dtype, at, first, form.is_buffer, is_trained, name)
                found.tensors.setdefault(name, tensor)
    return found


def region_of(held: Held) -> Region | None:
    """A tensor that no adapter places counts as split by hand, if the rank has all its values."""
    shape = tuple(held.values.shape)
    return held.region or (Region.all_of(shape) if shape == tuple(held.part.owner.shape) else None)


def _placed(held: Held) -> Part:
    region = region_of(held)
    shape = region.whole if region and not held.region else held.part.shape
    return replace(held.part, region=region, shape=shape)


def _form(holdings: Holdings, part: Part, layer: Any, own: str, full: str) -> Form:
    models = holdings.reader.models
    entry = models.neutral(layer, own, part.owner)
    shape = part.shape[::-1] if entry.transposed else part.shape
    if tuple(part.owner.shape) == part.shape and math.prod(entry.shape) == math.prod(shape):
        shape = entry.shape
    names = models.fused_names(replace(entry, name=full.removesuffix(own) + entry.name))
    return Form(names, shape, entry.transposed, part.key.role is not Role.PARAMETER)


def _users(holdings: Holdings) -> dict[int, list[tuple[Any, str]]]:
    """The layers that have each tensor, with their name for it."""
    found: dict[int, list[tuple[Any, str]]] = {}
    for _, layers in holdings.models:
        for layer in layers.values():
            for name, _, tensor in holdings.reader.models.own_tensors(layer):
                found.setdefault(id(tensor), []).append((layer, name))
    return found


def _layer_names(holdings: Holdings, parts: list[Part]) -> dict[int, str]:
    """Name each layer but the wrappers, by its id. A stage's layers follow their tensors' names."""
    by_layer = {id(part.layer): part.key for part in reversed(parts)}
    found: dict[int, str] = {}
    taken: set[str] = set()
    for model, layers in holdings.models:
        # A wrapper has the plain name of the layer inside it, which comes later.
        plain = {plain_name(path): layer for path, layer in layers.items()}
        whole: dict[str, str] = {}
        for path, layer in plain.items():
            if key := by_layer.get(id(layer)):
                for own, name in _renamed(path, key.name.rpartition(".")[0]):
                    whole.setdefault(own, f"{key.model}: {name}" if key.model else name)
        whole[""] = f"{model}: " if model else ""
        for path, layer in plain.items():
            above, _, own = path.rpartition(".")
            name = whole.setdefault(path, _below(whole.get(above, above), own))
            while name in taken:
                name += "'"
            taken.add(found.setdefault(id(layer), name))
    return found


def _renamed(path: str, whole: str) -> Iterator[tuple[str, str]]:
    """Yield the rank's name and the whole model's, for a layer and for those around it."""
    is_first = True
    while path and whole:
        (above, _, own), (whole_above, _, other) = path.rpartition("."), whole.rpartition(".")
        if own == other or own.isdecimal() or not is_first:
            yield path, whole
        if own != other and not (own.isdecimal() and other.isdecimal()):
            return
        path, whole, is_first = above, whole_above, False


def _below(layer: str, name: str) -> str:
    return f"{layer}.{name}" if layer and not layer.endswith(": ") else layer + name
