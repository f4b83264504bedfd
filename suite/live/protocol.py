"""What a backend reads of live objects, in terms that both frameworks share.

Nothing here calls a collective, or the `state_dict` of a model or an optimizer. Neutral names and
shapes are Torch's: a linear layer's weight is [out, in], and a batch norm has `running_mean` and
`running_var`. Types have NumPy's names, and bfloat16 travels as uint16 bits.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Protocol

from sameloss.common.arrays import Array, Shape
from sameloss.common.state.integers import Integers
from sameloss.common.state.keys import Key, Role
from sameloss.common.state.regions import Region

Settings = dict[str, Any]  # plain values, under neutral names and conventions
MASTER = "master"  # the slot of a copy that an optimizer steps on, in place of the parameter
UNNAMED = Key(Role.PARAMETER, "")  # for an optimizer's parameter that is in no model


class Tensors(Protocol):
    def is_tensor(self, value: object) -> bool: ...

    def is_dense(self, tensor: Any) -> bool:
        """Whether it is an ordinary tensor, which `read` and `assign` take."""

    def obstacle(self, tensor: Any) -> str | None:
        """Why this process cannot read or assign the whole tensor, as in "is sharded"."""

    def needs_gradient(self, tensor: Any) -> bool: ...

    def shape(self, tensor: Any) -> Shape:
        """The shape that it claims to have. One that has no values yet may have none."""

    def local_parts(self, tensor: Any) -> Iterator[Any]:
        """Yield the dense tensors that hold this rank's values."""

    def integers(self, part: Any) -> Integers:
        """Return the arithmetic of the device that has a local part: one object for each device."""

    def numbers(self, part: Any, chosen: slice) -> list[float]:
        """Read some elements of a local part, as if it were flat."""

    def read(self, tensor: Any) -> Array:
        """Copy the bits to the host, in the tensor's own shape."""

    def assign(self, tensor: Any, values: Array) -> None:
        """Overwrite the tensor in place, with bits of its own type and shape."""


class LayerKind(Enum):
    """The layers whose tensors the frameworks may store in different ways."""

    LINEAR = auto()
    EMBEDDING = auto()
    RESHAPED = auto()  # Paddle flattens the tensors of a LayerNorm, and a Bilinear's bias is a row


@dataclass(frozen=True, eq=False)
class ModelTensor:
    """A parameter or a persistent buffer under one name. A tied one is listed under each name."""

    name: str  # neutral, and without the prefixes of wrappers such as DDP
    layer: Any  # the module that owns it
    tensor: Any
    shape: Shape  # neutral
    transposed: bool = False  # whether the layer stores it as [in, out]
    is_buffer: bool = False


class Models(Protocol):
    LAYER: Any  # the class of all layers

    def role(self, kind: type) -> str | None:
        """Return "model", "optimizer", "scheduler", "scaler" or "generator"; "wrapper" for a
        library's object that an adapter needs; "plain" for a class that holds none of those, such
        as a tensor's; or None."""

    def layers(self, model: Any) -> dict[str, Any] | None:
        """Return its layers and wrappers by name, or None if it is not this framework's."""

    def children(self, layer: Any) -> Mapping[str, Any]: ...

    def wrapped(self, layer: Any) -> Any:
        """Return the layer that this one only wraps, or None."""

    def own_tensors(self, layer: Any) -> list[tuple[str, Role, Any]]:
        """List a layer's own parameters and buffers, each with its name."""

    def neutral(self, layer: Any, name: str, tensor: Any) -> ModelTensor:
        """Describe one of those. Its name is still without the layer's."""

    def kind_of(self, entry: ModelTensor) -> LayerKind | None: ...

    def fused_names(self, entry: ModelTensor) -> list[str]:
        """Name the equal runs of rows in it: three if it is fused, and none if the other
        framework has no such tensor."""

    def settings(self, layer: Any) -> Settings: ...

    def computes_in(self, layers: Mapping[str, Any]) -> set[str]:
        """The types in which a model computes, apart from those of its weights and of autocast."""

    def hook_state(self, layers: Mapping[str, Any]) -> dict[str, Any]:
        """The state of a model's hooks that reduce gradients, by a name for each."""

    def is_stage(self, model: Any) -> bool:
        """Whether an unwrapped model is known to be only this rank's part of a pipeline."""

    def is_compiled(self, model: Any) -> bool:
        """Whether a compiler runs any part of it. A hook would change what it compiles."""


@dataclass
class OptimizerState:
    """What is found in an optimizer."""

    parameters: list[Any]
    slots: list[tuple[Any, str, Any]]  # each is a parameter, the slot's name and its value
    rates: list[float]  # the learning rates
    # The values that count its updates, by their name. Reading them waits for the device.
    counts: Callable[[], dict[str, set[str]]]
    settings: list[dict[str, Any]] = field(default_factory=list)


class Optimizers(Protocol):
    def inside(self, given: Any) -> list[Any]:
        """Return the framework's own optimizers inside any wrapper or container."""

    def state(self, optimizer: Any) -> OptimizerState: ...

    def rules(self, optimizer: Any) -> dict[int, Settings]:
        """The settings with which it updates each parameter, by the parameter's id."""


@dataclass(frozen=True, eq=False)
class Part:
    """A region of one whole tensor, which a live tensor holds on this rank.

    The region is in the framework's own orientation. Its `whole` may have more axes than `shape`,
    so that a shard of a fused tensor is one box.
    """

    key: Key  # with the name that the model gives it on one rank; the slot MASTER for a copy
    region: Region | None  # None if nothing says where it lies
    shape: Shape  # of the whole tensor
    owner: Any  # the model's own tensor
    layer: Any  # that has the owner, if any
    start: int = 0  # where it begins in the flattened local values of the live tensor
    count: int | None = None  # of its values there, if it has no region and is not all of them

    @property
    def size(self) -> int | None:
        return self.count if self.region is None else self.region.size

    def run(self, first: int, count: int, start: int = 0) -> "Part":
        """Take `count` of its values from number `first` on. Another tensor has them at `start`."""
        region = self.region and self.region.run(first, count)
        return replace(self, region=region, start=start, count=count)

    def as_master(self) -> "Part":
        return replace(self, key=self.key._replace(role=Role.SLOT, slot=MASTER))


@dataclass(frozen=True)
class Placing:
    """What an adapter gets. It corrects `parts` for the tensors that its library has sharded."""

    models: Sequence[tuple[str, dict[str, Any]]]  # each one's variable, and its layers by name
    optimizers: Sequence[Any]  # the framework's own
    states: Sequence[OptimizerState]  # of those
    wrappers: Sequence[Any]
    # By the id of a live tensor: a model's, an optimizer's parameter, or a slot or gradient that
    # does not lie as its parameter does. An empty list stands for a tensor that is no state.
    parts: dict[int, list[Part]]
    # The live tensors that hold the models' parameters and buffers, by their id.
    weights: dict[int, Any] = field(default_factory=dict)
    # By a tensor's id, the gradient that `parts` places, if it is not the object that `grad` gives.
    gradients: dict[int, Any] = field(default_factory=dict)

    def owners(self) -> list[Any]:
        """List the models' own tensors, of which this rank has some values."""
        parts = (part for tensor in self.weights for part in self.parts[tensor])
        return list({id(part.owner): part.owner for part in parts}.values())

    def substitute(self, tensors: Iterable[Any], shard: Any, parts: list[Part]) -> None:
        """Read weights from the shard that a library keeps, and not from the layers' tensors."""
        for tensor in tensors:
            self.weights.pop(id(tensor), None)
        self.weights[id(shard)], self.parts[id(shard)] = shard, parts

    def joined(self, tensors: Sequence[Any], sizes: Sequence[int]) -> list[Part]:
        """Return the parts of a flat tensor in which these lie one after the other."""
        found, start = [], 0
        for tensor, size in zip(tensors, sizes, strict=True):
            for part in self.parts.get(id(tensor), ()):
                count = size if part.size is None else part.size
                found.append(replace(part, start=start + part.start, count=count))
            start += size
        return found

    def rename(self, keys: Mapping[Key, Key]) -> None:
        changed = {old: new for old, new in keys.items() if old != new}
        for tensor, parts in self.parts.items() if changed else ():
            self.parts[tensor] = [replace(p, key=changed.get(p.key, p.key)) for p in parts]

    def join(self, names: Mapping[Key, str]) -> None:
        """Make those tensors the main model's, under those names, unless another has the name."""
        taken = {part.key for parts in self.parts.values() for part in parts} - names.keys()
        keys = {}
        for old in sorted(names, key=lambda key: key.model):
            new = old._replace(name=names[old], model="")
            keys[old] = new._replace(model=old.model) if new in taken else new
            taken.add(keys[old])
        self.rename(keys)

    def drop(self, keys: Iterable[Key]) -> None:
        """Say that those tensors are no state on this rank."""
        dropped = set(keys)
        for tensor, parts in self.parts.items() if dropped else ():
            self.parts[tensor] = [part for part in parts if part.key not in dropped]


Adapter = Callable[[Placing], None]


class Process(Protocol):
    def generators(self) -> dict[str, bytes]:
        """Read the state of each global generator that is in use."""

    def is_global(self, generator: Any) -> bool: ...

    def tunes_kernels(self) -> bool:
        """Whether it picks kernels by timing them, so that two processes may round differently."""

    def settings(self) -> dict[str, str]:
        """Give its version, and the settings that may change how it rounds."""

    def rank_and_world(self) -> tuple[int, int] | None:
        """Return the rank and the world size, or None if there is no process group."""


class Listener(Protocol):
    """What the hooks in a user's trainer report to."""

    def optimizer_is_built(self) -> None: ...

    def loader_starts(self) -> None: ...

    def loader_seed_starts(self) -> None:
        """A data loader is about to draw the seed of its workers, whether it has any or not."""

    def loader_seed_ends(self) -> None: ...

    def forward(self, layer: Any, inputs: Any, training: bool, autocast: str | None) -> None: ...

    def backward(self, loss: Any) -> None: ...

    def backward_ends(self) -> None: ...

    def update_starts(self, optimizer: Any) -> None: ...

    def update_continues(self) -> None:
        """The optimizer steps on its next group. DeepSpeed's ZeRO has its gradients only now."""

    def update_ends(self) -> None: ...

    def warm_up_ends(self) -> None:
        """A backward pass is captured in a graph. The passes before it only prepared for that."""

    def replay_starts(self) -> None:
        """A captured graph is about to run, and not inside a layer's call or a backward pass."""


class Hooks(Protocol):
    def install(self, listener: Callable[[], Listener]) -> None:
        """Hook the framework. `listener` gives that of the calling process."""

    def watch(
        self, layer: Any, enters: Callable[[Any], None], leaves: Callable[[Any], None]
    ) -> list[Any]:
        """Report the inputs and outputs of each call. Return handles that have `remove()`."""


Gradients = Sequence[tuple[Any, Any]]  # each is a parameter, and its gradient or None


class GradientListener(Protocol):
    def clips(self, gradients: Gradients) -> None:
        """One of the framework's clips is about to get these."""

    def applies(self, optimizer: Any, gradients: Gradients, scale: float) -> None:
        """An optimizer's rule is about to use these, after any clip. It divides them by `scale`."""


class Tracing(Protocol):
    """The further hooks of a run whose steps are traced layer by layer."""

    def install(self, listener: Callable[[], GradientListener]) -> None: ...

    def local(self, tensor: Any) -> Any:
        """Return this rank's values of an activation."""
