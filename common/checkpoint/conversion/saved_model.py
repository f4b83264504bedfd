"""A model and its optimizer's state, as far as a checkpoint's files describe them."""

from dataclasses import dataclass, field

from sameloss.common.checkpoint.formats import slicing
from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor
from sameloss.common.checkpoint.portable_model import ModelManifest, Numbering
from sameloss.common.optimizers.rule import STEP
from sameloss.common.recording import state
from sameloss.common.state.slots import POWERS

COUNTS = (STEP, *POWERS)  # the slots that do not have their parameter's shape
Slots = dict[str, StoredTensor]


@dataclass
class SavedModel:
    """What a portable model holds. The fields that its manifest has too are described there."""

    framework: str
    weights: dict[str, StoredTensor]  # under each name, if it is tied
    tied: dict[str, str] = field(default_factory=dict)
    as_saved: set[str] = field(default_factory=set)
    in_out: set[str] = field(default_factory=set)
    optimizer: str | None = None
    trained: set[str] = field(default_factory=set)
    slots: dict[str, Slots] = field(default_factory=dict)  # by the owner's name or number
    numbering: Numbering | None = None

    @classmethod
    def of(cls, about: ModelManifest, contents: Contents) -> "SavedModel":
        model = cls(about.framework, {}, dict(about.tied), set(about.as_saved), set(about.in_out))
        model.optimizer, model.trained = about.optimizer, set(about.trained)
        model.numbering = about.numbering
        for key, tensor in contents.tensors.items():
            name = key.partition("/")[2]
            if key == state.parameter_key(name):
                model.weights[name] = tensor
            else:
                name, _, slot = name.rpartition("/")
                model.slots.setdefault(name, {})[slot] = tensor
        return model

    def first_name(self, name: str) -> str:
        return self.tied.get(name, name)

    @property
    def untied(self) -> list[str]:
        """One name for each tensor."""
        return [name for name in self.weights if name not in self.tied]

    def turn(self, first_name: str) -> None:
        """Transpose a matrix with its moments. `retie` passes that on to its other names."""
        self.weights[first_name] = slicing.transposed(self.weights[first_name])
        if first_name in self.slots:
            self.slots[first_name] = turned(self.slots[first_name])

    def retie(self) -> None:
        self.weights |= {alias: self.weights[name] for alias, name in self.tied.items()}

    def drop_optimizer(self) -> None:
        self.optimizer, self.trained, self.slots, self.numbering = None, set(), {}, None

    def manifest(self) -> ModelManifest:
        def in_order(names: set[str]) -> list[str]:
            return [name for name in self.weights if name in names]

        return ModelManifest(
            self.framework,
            self.optimizer,
            trained=in_order(self.trained),
            tied=self.tied,
            as_saved=in_order(self.as_saved),
            in_out=in_order(self.in_out),
            numbering=self.numbering,
        )

    def weights_by_key(self) -> dict[str, StoredTensor]:
        return {state.parameter_key(name): self.weights[name] for name in self.untied}

    def slots_by_key(self) -> dict[str, StoredTensor]:
        return {
            state.optimizer_key(name, slot): tensor
            for name, slots in self.slots.items()
            for slot, tensor in slots.items()
        }


def turned(slots: Slots) -> Slots:
    return {s: t if s in COUNTS else slicing.transposed(t) for s, t in slots.items()}


def shape_of(slots: Slots) -> tuple[int, ...] | None:
    """The shape of the parameter that has these slots, if they show it."""
    return next((tensor.shape for slot, tensor in slots.items() if slot not in COUNTS), None)


def numbered(position: int) -> str:
    return f"#{position}"
