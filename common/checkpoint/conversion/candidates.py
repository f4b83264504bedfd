"""Lists the models that a checkpoint may hold: each file or dictionary of weights is one."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from sameloss.common.checkpoint.conversion.containers import (
    MODULES_OWN,
    beginnings,
    container_of,
)
from sameloss.common.checkpoint.formats.contents import Contents, Inert
from sameloss.common.checkpoint.inspection.kinds import kind_of
from sameloss.common.errors import CheckpointError
from sameloss.common.state.keys import Kind
from sameloss.common.state.wrappers import LAYER_WRAPPERS, MODEL_WRAPPERS

_UNSAVED = "_non_persistent_buffers_set"
_OF_A_LAYER = re.compile(r"\.\D[^.]*$")


@dataclass
class Candidate:
    container: str
    entries: dict[str, str]  # by the model's own name for each

    @classmethod
    def of(cls, container: str, names: Iterable[str]) -> "Candidate":
        inside = {MODULES_OWN.sub("", name.removeprefix(container)): name for name in names}
        return cls(container, dict(zip(unwrapped(inside), inside.values(), strict=True)))

    def require_plain(self, contents: Contents) -> None:
        """Refuse a tensor that is a record of other tensors, such as a quantized one."""
        for name in self.entries.values():
            for whole in beginnings(name.removeprefix(self.container))[1:]:
                record = contents.values.get(self.container + whole[:-1])
                if isinstance(record, Inert) and not MODULES_OWN.search(name):
                    raise CheckpointError(f"{whole[:-1]} is no plain tensor, but {record}")


def candidates(contents: Contents, taken: Collection[str]) -> list[Candidate]:
    """`taken` are the entries of optimizers."""
    found: dict[str, list[str]] = {}
    for name in free_tensors(contents, taken):
        found.setdefault(container_of(name, contents), []).append(name)
    return [Candidate.of(container, names) for container, names in found.items()]


def free_tensors(contents: Contents, taken: Collection[str]) -> list[str]:
    """Leave out the generators' states. A layer's buffer stays, whatever its name is."""
    names = [n for n in contents.tensors if n not in taken and not _is_unsaved(n, contents)]
    states = {n: container_of(n, contents) for n in names if kind_of(n, contents) is Kind.RNG}
    models = {container_of(n, contents) for n in names if n not in states} if states else set()
    return [
        name
        for name in names
        if name not in states
        or (states[name] in models and _OF_A_LAYER.search(name.removeprefix(states[name])))
    ]


def _is_unsaved(name: str, contents: Contents) -> bool:
    """A pickled module has the buffers that its `state_dict` would leave out."""
    layer, found, own = name.rpartition("_buffers.")
    unsaved = contents.values.get(layer + _UNSAVED) if found else None
    return isinstance(unsaved, list) and own in unsaved


def unwrapped(names: Collection[str]) -> list[str]:
    """Remove what wrappers have put into a model's names. One of the whole model is in all."""
    paths = [[part for part in name.split(".") if part not in LAYER_WRAPPERS] for name in names]
    while paths and all(path[1:] and path[0] == paths[0][0] in MODEL_WRAPPERS for path in paths):
        paths = [path[1:] for path in paths]
    plain = [".".join(path) for path in paths]
    return plain if len(set(plain)) == len(plain) else list(names)


def looks_like_layers(candidate: Candidate) -> bool:
    return any("." in name or name == "weight" for name in candidate.entries)


def has_weights(candidate: Candidate, contents: Contents) -> bool:
    names = candidate.entries.values()
    return any(contents.tensors[n].shape and kind_of(n, contents) is Kind.PARAMETERS for n in names)
