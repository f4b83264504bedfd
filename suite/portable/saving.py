"""`save_portable`: writes a user's model and optimizer so that either framework loads them."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.checkpoint import portable_model
from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.checkpoint.formats.slicing import computed
from sameloss.common.checkpoint.mapping.files import Given
from sameloss.common.optimizers.rule import STEP
from sameloss.common.recording import state
from sameloss.common.state.dtypes import dtype_of
from sameloss.suite.portable.links import CARRIED_COUNTS, Link, LinkedModel


def save_portable(
    folder: str | os.PathLike[str],
    model: Any,
    optimizer: Any = None,
    *,
    mapping: Given = None,
) -> None:
    """Save a Torch or Paddle model, and the state of its SGD, Adam or AdamW, for either framework.

    `mapping` turns the model's names into the stored ones, as in `load_portable`. The folder is
    written whole or not at all, and replaces only an earlier save. See docs/porting.md.
    """
    linked = LinkedModel(model, optimizer, mapping)
    linked.require_no_problems(refusal := f"the model cannot be saved to {folder}")
    weights, slots = _File(linked), _File(linked)
    for link in linked.links:
        keys = [state.parameter_key(names[0]) for names in link.names]
        weights.add_link(keys, link, [_most_exact(linked, part.tensor) for part in link.parts])
        _add_state(linked, link, slots)
    for name, layer in linked.counts_to_carry().items():
        if layer in CARRIED_COUNTS:
            weights.add_array(state.parameter_key(name), CARRIED_COUNTS[layer])
    linked.require_no_problems(refusal)
    trained = (link for link in linked.links if linked.trains(link.parts[0]))
    about = portable_model.ModelManifest(
        linked.reader.framework,
        linked.optimizer.kind if linked.optimizer else None,
        trained=[names[0] for link in trained for names in link.names],
        tied={n: names[0] for link in linked.links for names in link.names for n in names[1:]},
    )
    portable_model.write(Path(folder), about, weights.tensors, slots.tensors)


class _File:
    """The tensors of one file. They are read one link at a time, as the file is written."""

    def __init__(self, linked: LinkedModel) -> None:
        self.linked = linked
        self.tensors: dict[str, StoredTensor] = {}

    def add_link(self, keys: Sequence[str], link: Link, tensors: Sequence[Any]) -> None:
        read = self.linked.reader.tensors.read
        if len(set(map(dtype_of, tensors))) > 1:
            self.linked.problems.append(f"{link.label} cannot be joined: their types differ")
            return
        own = [
            computed(dtype_of(t), p.shape, partial(lambda p, t: p.to_neutral(read(t)), p, t))
            for p, t in zip(link.parts, tensors, strict=True)
        ]
        self.tensors |= zip(keys, link.arrangement.to_stored(own), strict=True)

    def add_array(self, key: str, values: Array) -> None:
        self.tensors[key] = computed(values.dtype.name, values.shape, lambda: values)


def _most_exact(linked: LinkedModel, tensor: Any) -> Any:
    master = linked.optimizer.master(tensor) if linked.optimizer else None
    return tensor if master is None else master


def _add_state(linked: LinkedModel, link: Link, file: _File) -> None:
    if not (optimizer := linked.optimizer):
        return
    slots = [optimizer.slots(part.tensor) if linked.holds(part) else {} for part in link.parts]
    progress = {
        (linked.trains(part), tuple(own), optimizer.steps(part.tensor) if own else None)
        for part, own in zip(link.parts, slots, strict=True)
    }
    if len(progress) > 1:
        linked.problems.append(f"{link.label} cannot be joined: they were not trained alike")
        return
    ((_, slot_names, steps),) = progress
    for slot in slot_names:
        keys = [state.optimizer_key(names[0], slot) for names in link.names]
        file.add_link(keys, link, [own[slot] for own in slots])
    if steps is not None:
        for names in link.names:
            file.add_array(state.optimizer_key(names[0], STEP), np.array(steps, np.int64))
