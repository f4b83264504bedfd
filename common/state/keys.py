"""Typed keys for the pieces of a training's state."""

from enum import Enum
from typing import NamedTuple


class Kind(str, Enum):
    """The kinds of state that a resume can lose, in the order in which a step uses them."""

    DATA = "data"
    PARAMETERS = "parameters"
    MODE = "mode"
    RNG = "rng"
    SCALER = "scaler"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    SCHEDULER = "scheduler"
    EXTRA = "extra"

    def __str__(self) -> str:
        return self.value


class Role(str, Enum):
    """What a piece of state is for, within its kind."""

    BATCH = "batch"  # as the trainer reports it
    INPUT = "input"  # as the model gets it
    ELEMENTS = "elements"  # of the batch, in any order and on any rank
    PARAMETER = "parameter"
    BUFFER = "buffer"
    UNSAVED_BUFFER = "non-persistent buffer"
    MODE = "mode"  # train or eval
    FROZEN = "frozen parameters"
    GLOBAL_GENERATOR = "global generator"
    OWN_GENERATOR = "own generator"  # an object of the trainer's
    LOSS_SCALE = "loss scale"
    SCALER_COUNTER = "scaler's counter"
    GRADIENT = "gradient"
    HOOK = "hook's state"  # of one that reduces gradients
    SLOT = "slot"  # an optimizer's tensor for one parameter
    UPDATE_COUNT = "update count"
    SETTINGS = "settings"  # of the optimizer
    HYPERPARAMETER = "hyperparameter"  # one setting, with its values in all groups
    LEARNING_RATE = "learning rate"
    SCHEDULER_COUNTER = "scheduler's counter"
    EXTRA = "extra"


_ROLES = {
    Kind.DATA: (Role.BATCH, Role.INPUT, Role.ELEMENTS),
    Kind.PARAMETERS: (Role.PARAMETER, Role.BUFFER, Role.UNSAVED_BUFFER),
    Kind.MODE: (Role.MODE, Role.FROZEN),
    Kind.RNG: (Role.GLOBAL_GENERATOR, Role.OWN_GENERATOR),
    Kind.SCALER: (Role.LOSS_SCALE, Role.SCALER_COUNTER),
    Kind.GRADIENTS: (Role.GRADIENT, Role.HOOK),
    Kind.OPTIMIZER: (Role.SLOT, Role.UPDATE_COUNT, Role.SETTINGS, Role.HYPERPARAMETER),
    Kind.SCHEDULER: (Role.LEARNING_RATE, Role.SCHEDULER_COUNTER),
    Kind.EXTRA: (Role.EXTRA,),
}
_KINDS = {role: kind for kind, roles in _ROLES.items() for role in roles}
_TENSORS = {*_ROLES[Kind.PARAMETERS], *_ROLES[Kind.GRADIENTS], Role.SLOT, Role.EXTRA}
_WORDS = {
    Role.BATCH: "the batch",
    Role.INPUT: "the model's input",
    Role.ELEMENTS: "the batch",
    Role.PARAMETER: "{name}",
    Role.BUFFER: "{name} (buffer)",
    Role.UNSAVED_BUFFER: "{name} (non-persistent buffer)",
    Role.MODE: "the mode{of_model}",
    Role.FROZEN: "the set of frozen parameters{of_model}",
    Role.GLOBAL_GENERATOR: "{name}'s generator",
    Role.OWN_GENERATOR: "the generator `{name}`",
    Role.GRADIENT: "the accumulated gradient of {name}",
    Role.HOOK: "{name} (the state of a gradient hook)",
    Role.SLOT: "{name} {slot}",
    Role.EXTRA: "{name}",
}


class Key(NamedTuple):
    """One piece of state on one rank."""

    role: Role
    name: str  # for a tensor, the model's own name of the parameter
    slot: str = ""  # such as `exp_avg`
    model: str = ""  # the variable of a model that is not the main one, such as an average
    rank: int = 0

    @property
    def kind(self) -> Kind:
        return _KINDS[self.role]

    @property
    def is_tensor(self) -> bool:
        return self.role in _TENSORS

    @property
    def is_updated(self) -> bool:
        """Whether it is one of the large tensors that an update changes."""
        return self.role in (Role.PARAMETER, Role.SLOT)

    @property
    def full_name(self) -> str:
        return f"{self.model}: {self.name}" if self.model else self.name

    @property
    def path(self) -> str:
        """The key as one text without its rank, as in `optimizer/embed.weight/exp_avg`."""
        return "/".join(filter(None, (self.kind.value, self.full_name, self.slot)))

    def __str__(self) -> str:
        return _WORDS.get(self.role, "the {kind}'s {name}").format(
            kind=self.kind,
            name=self.full_name,
            slot=self.slot,
            of_model=f" of {self.model}" if self.model else "",
        )
