"""Turns an opened checkpoint into a model with its optimizer's state. No tensor is read whole."""

from collections import Counter
from dataclasses import dataclass, field, replace

from sameloss.common.checkpoint import formats
from sameloss.common.checkpoint.conversion import origin, owners
from sameloss.common.checkpoint.conversion.choosing import Choice
from sameloss.common.checkpoint.conversion.containers import beginnings
from sameloss.common.checkpoint.conversion.optimizers import (
    MASTER,
    OptimizerError,
    SavedOptimizer,
)
from sameloss.common.checkpoint.conversion.samples import look_alike
from sameloss.common.checkpoint.conversion.saved_model import COUNTS, SavedModel, Slots, numbered
from sameloss.common.checkpoint.formats import slicing
from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor
from sameloss.common.checkpoint.inspection.names import is_one_ranks
from sameloss.common.checkpoint.inspection.opened import Checkpoint
from sameloss.common.checkpoint.inspection.trainers import TRANSFORMERS
from sameloss.common.checkpoint.manifest import HUGGINGFACE, PORTABLE
from sameloss.common.checkpoint.mapping.storage import TABLE, Storage
from sameloss.common.checkpoint.portable_model import ModelManifest, Numbering
from sameloss.common.errors import CheckpointError
from sameloss.common.wording import abridged


@dataclass
class Extracted:
    model: SavedModel
    used: set[str] = field(default_factory=set)  # the checkpoint's entries that it has
    containers: list[str] = field(default_factory=list)  # of the weights, and of the state
    obstacle: str = ""  # why the optimizer's state is not there, though the checkpoint has some

    def left_out(self, checkpoint: Checkpoint) -> Counter[str]:
        """Count the other entries, by the outermost key that has nothing of the model."""
        contents = checkpoint.contents
        around = {each for name in self.used for each in beginnings(name)}
        return Counter(
            next((each[:-1] for each in beginnings(name)[1:] if each not in around), name)
            for name in (*contents.tensors, *contents.values)
            if name not in self.used
        )


def extract(checkpoint: Checkpoint, storage: Storage) -> Extracted:
    """Raises UsageError, with a reason that does not name the checkpoint."""
    if checkpoint.unjoined_weights:
        raise CheckpointError(checkpoint.unjoined_weights[0].rstrip("."))
    if checkpoint.unjoined and storage.optimizer != "":
        found = _extracted(checkpoint, replace(storage, optimizer=""))
        found.obstacle = checkpoint.unjoined[0].rstrip(".")
    else:
        found = _extracted(checkpoint, storage)
    storage.require_used(found.model.weights)
    return found


def _extracted(checkpoint: Checkpoint, storage: Storage) -> Extracted:
    contents, manifest = checkpoint.contents, checkpoint.manifest
    if checkpoint.about:
        found = Extracted(
            SavedModel.of(checkpoint.about, contents), {*contents.tensors, *contents.values}
        )
        _orient(found.model, {name: storage.is_transposed(name) for name in found.model.as_saved})
        return found
    if manifest and manifest.kind != HUGGINGFACE:
        is_portable = manifest.kind == PORTABLE
        tensors = contents.tensors if is_portable else formats.canonical(checkpoint.path, manifest)
        about = ModelManifest(manifest.framework, None, [], {})
        return Extracted(SavedModel.of(about, Contents(tensors)), set(contents.tensors))
    if pieces := [name for name in contents.values if name.endswith(".part_of")]:
        raise CheckpointError(
            f"it has only one rank's part of {pieces[0].removesuffix('.part_of')}. "
            "Name the folder that has the files of all ranks"
        )
    return _Extraction(checkpoint, storage).result()


class _Extraction:
    def __init__(self, checkpoint: Checkpoint, storage: Storage) -> None:
        self.contents = contents = checkpoint.contents
        self.storage, self.writer = storage, checkpoint.writer
        self.choice = Choice(contents)
        found = self.choice.model(storage.model)
        found.require_plain(contents)
        if "" in found.entries:
            raise CheckpointError("it holds a tensor with no name, and no model")
        self.as_named = found
        self.names = {name: origin.neutral_name(name, found, contents) for name in found.entries}
        self.entries = {self.names[name]: entry for name, entry in found.entries.items()}
        weights = {name: contents.tensors[entry] for name, entry in self.entries.items()}
        self.model = SavedModel(origin.framework_of(found, contents), weights, self._ties())
        self.found = Extracted(self.model, set(self.entries.values()), [found.container])

    def result(self) -> Extracted:
        model = self.model
        try:
            if chosen := self.choice.optimizer(self.as_named, self.storage.optimizer):
                self._take_state(chosen)
        except OptimizerError as error:
            model.drop_optimizer()
            self.found.obstacle = str(error)
        for name in (n for n, each in model.weights.items() if len(each.shape) > 2):
            if self.storage.is_transposed(name):
                raise CheckpointError(
                    f"{TABLE}.transposed is for matrices, and {name} has more axes. For a stack of "
                    "experts, put .T in the rule that unstacks it"
                )
        matrices = (name for name in model.untied if len(model.weights[name].shape) == 2)
        _orient(model, {name: self._is_in_out(name) for name in matrices})
        return self.found

    def _ties(self) -> dict[str, str]:
        """Torch saves one storage under each name, and Paddle a copy with the same own name."""
        by_place: dict[StoredTensor, str] = {}
        by_own_name: dict[str, StoredTensor] = {}
        ties = {}
        for name, entry in self.entries.items():
            tensor = self.contents.tensors[entry]
            original = by_own_name.setdefault(self.contents.paddle_names.get(entry, entry), tensor)
            if original is not tensor and original.has_same_bits(tensor):
                tensor = original
            if tensor.size and (first := by_place.setdefault(tensor, name)) != name:
                ties[name] = first
        return ties

    def _is_in_out(self, name: str) -> bool | None:
        if (said := self.storage.is_transposed(name)) is not None:
            return said
        return origin.is_in_out(name, self.entries[name], self.model.framework, self.contents)

    def _take_state(self, optimizer: SavedOptimizer) -> None:
        model, slots = self.model, optimizer.slots(self.contents)
        model.framework = model.framework or optimizer.framework
        if model.framework != optimizer.framework:  # then its moments may lie otherwise
            raise OptimizerError(
                f"{optimizer.label} is not of the framework that saved the weights"
            )
        if (names := self._owners(optimizer)) is None:
            model.optimizer = optimizer.kind()
            self._keep_numbers(optimizer, slots)
        else:
            names = {key: model.first_name(name) for key, name in names.items()}
            for key, own in slots.items():  # first, since the weights alone need these too
                if master := own.pop(MASTER, None):
                    name = names[key]
                    model.weights[name] = _master(name, model.weights[name], master)
                    self.found.used.add(optimizer.entries[key][MASTER])
            model.optimizer = optimizer.kind()
            for key in filter(slots.get, slots):
                self._give(names[key], slots[key], optimizer)
            if model.optimizer:
                model.trained = set(names.values() if self._is_exact(optimizer) else model.untied)
        self.found.used |= {name for own in optimizer.entries.values() for name in own.values()}
        self.found.containers.append(optimizer.prefix)

    def _is_exact(self, optimizer: SavedOptimizer) -> bool:
        """Whether a weight that it does not name lacks its state, and has not merely had no step.

        That is so if it lists its parameters, or if the state may be in a lost rank's file."""
        entries = (name for own in optimizer.entries.values() for name in own.values())
        path = origin.file_of(entries, self.contents)
        return bool(path and (optimizer.listed("params") or is_one_ranks(path)))

    def _owners(self, optimizer: SavedOptimizer) -> owners.Owners | None:
        """None leaves them to the optimizer that loads the state."""
        listed, given = optimizer.listed("params"), optimizer.listed("param_names")
        if self.storage.owners:
            found = owners.by_mapping(optimizer, self.model, self.storage.owners)
        elif optimizer.is_numbered and not (given and len(given) == len(listed)):
            if not owners.fits(optimizer, self.as_named, self.contents):
                raise OptimizerError(
                    f"the state of {optimizer.label} has shapes that the model lacks"
                )
            return owners.by_shapes(optimizer, self.model, self.contents)
        else:
            keys = (
                dict(zip(listed, given, strict=True))
                if optimizer.is_numbered
                else {key: key for key in (*optimizer.entries, *listed)}
            )
            names = owners.by_names(set(keys.values()), self.as_named, self.contents)
            if names is None:
                raise OptimizerError(
                    f"the files do not show which weights {optimizer.label} means by "
                    f"{abridged(list(keys.values()), 2)}"
                )
            found = {key: self.names[names[name]] for key, name in keys.items()}
        if strangers := [key for key in optimizer.entries if key not in found]:
            raise OptimizerError(f"no group of {optimizer.label} has {abridged(strangers)}")
        return found

    def _give(self, name: str, slots: Slots, optimizer: SavedOptimizer) -> None:
        shape = self.model.weights[name].shape
        for slot, tensor in slots.items():
            if slot not in COUNTS and tensor.shape != shape:
                raise OptimizerError(
                    f"{name} is {list(shape)}, and its {slot} in {optimizer.label} is "
                    f"{list(tensor.shape)}"
                )
        known = self.model.slots.setdefault(name, slots)  # a tied one may be there under each name
        if known is not slots and not (
            known.keys() == slots.keys() and all(slots[s].has_same_bits(known[s]) for s in slots)
        ):
            raise OptimizerError(f"{optimizer.label} has two states for {name}")

    def _keep_numbers(self, optimizer: SavedOptimizer, slots: dict[str, Slots]) -> None:
        positions = {key: at for at, key in enumerate(optimizer.listed("params"))}
        if not slots.keys() <= positions.keys():
            raise OptimizerError(
                f"{optimizer.label} has only numbers, and no list of its parameters"
            )
        self.model.slots = {numbered(positions[key]): own for key, own in slots.items()}
        lists = (group.get("params") for group in optimizer.groups.values())
        is_ordered = origin.keeps_the_order(self.as_named, self.contents)
        self.model.numbering = Numbering(
            groups=[len(each) for each in lists if isinstance(each, list)],
            order=self.model.untied if is_ordered else [],
            follows_the_model=self.writer == TRANSFORMERS,
        )


def _orient(model: SavedModel, in_out: dict[str, bool | None]) -> None:
    """Make the matrices [out, in]. Those of which nothing is known stay as they were saved."""
    model.as_saved = {name for name, how in in_out.items() if how is None}
    for name in filter(in_out.get, in_out):
        model.turn(name)
        model.in_out.add(name)
    model.retie()


def _master(name: str, weight: StoredTensor, master: StoredTensor) -> StoredTensor:
    """The master stands for its weight, so it must not be that of another model, or step."""
    if master.size == weight.size and look_alike(weight, slicing.reshaped(master, weight.shape)):
        return slicing.reshaped(master, weight.shape)
    raise OptimizerError(f"the optimizer's master copy of {name} is not that weight")
