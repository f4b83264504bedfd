"""What is trained. The defaults make every piece of training state matter to the loss."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from sameloss.common.arrays import Shape
from sameloss.common.errors import require, require_choice, require_counts
from sameloss.common.models import FAMILIES, family_of
from sameloss.common.models.moe import ROUTERS
from sameloss.common.models.table import Parameter
from sameloss.common.optimizers import RULES
from sameloss.common.optimizers.rule import Rule

MAX_SEED = 2**31 - 1
MAX_LAYERS = 10_000
AVERAGE = "average."  # starts the name of a parameter's moving average


@dataclass(frozen=True)
class Model:
    """A causal transformer with fused QKV. `common/models` has the families.

    Only the family `moe` has experts. Its `router` starts out `random`, or with a last expert that
    is `idle` for two steps, or with two experts whose scores are `tied` within rounding.

    With a `config`, the model is one of Transformers' or paddleformers' own: see `from_config`.
    """

    family: str = "gpt"
    vocabulary: int = 67
    hidden: int = 32
    layers: int = 4
    heads: int = 4
    queries_per_key: int = 1
    length: int = 8
    dropout: float = 0.1
    attention_dropout: bool = False  # dropout acts on the heads too, which TP ranks do not share
    tied: bool = True  # the output layer is the token table
    lora: int = 0  # the rank of an adapter beside each QKV, or 0 for none
    experts: int = 4
    router: str = "random"
    config: str | None = None  # the text of a config.json

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Model:
        """The library's model that a `config.json` describes. Only its sizes become this one's."""
        family, layers = config.get("model_type"), config.get("num_hidden_layers", 1)
        is_named = isinstance(family, str) and re.fullmatch(r"[\w-]{1,99}", family, re.ASCII)
        require(is_named, 'a configuration needs a "model_type", such as "llama"')
        is_count = type(layers) is int and 0 < layers <= MAX_LAYERS
        require(is_count, f'"num_hidden_layers" must be from 1 to {MAX_LAYERS:,}, not {layers!r}')
        tiny = cls(vocabulary=61, hidden=64, layers=2, queries_per_key=2, length=32, dropout=0.0)
        return replace(tiny, family=str(family), config=json.dumps(dict(config)))

    def __post_init__(self) -> None:
        require_counts(self, "vocabulary", "hidden", "layers", "heads", "queries_per_key", "length")
        require_counts(self, "experts")
        require_counts(self, "lora", least=0)
        require_choice("Model.router", self.router, ROUTERS)
        require(0 <= self.dropout < 1, f"Model.dropout must be in [0, 1), not {self.dropout}")
        require(
            self.hidden % self.heads == 0,
            f"{self.heads} heads do not divide the hidden size {self.hidden}",
        )
        require(
            self.heads % self.queries_per_key == 0,
            f"{self.queries_per_key} queries per key do not divide {self.heads} heads",
        )
        if not self.config:
            require_choice("Model.family", self.family, tuple(FAMILIES))
            family_of(self)  # a family may check the sizes further

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def key_heads(self) -> int:
        return self.heads // self.queries_per_key


@dataclass(frozen=True)
class Data:
    """Seeded samples, shuffled anew in each epoch.

    `irregular` adds random position ids and attention masks. `tokens` names a .npy file of
    token ids to cut the samples from, in place of random ones. With `workers`, the framework's
    own loader and sampler deliver them, in an order of their own, from that many processes.

    `uneven_labels` ignores many of the labels, and the loss is the mean over those of the global
    batch that remain. `packed` fills each sample with documents that do not see each other.
    """

    samples: int = 24
    batch: int = 8
    micro_batch: int = 2
    irregular: bool = False
    tokens: str | None = None
    workers: int = 0
    uneven_labels: bool = False
    packed: bool = False

    def __post_init__(self) -> None:
        require_counts(self, "samples", "batch", "micro_batch")
        require_counts(self, "workers", least=0)
        require(
            not (self.irregular and self.packed),
            "Data.irregular and Data.packed both set the positions and masks: choose one",
        )

    @property
    def has_masks(self) -> bool:
        """Whether each sample has positions and an attention mask of its own."""
        return self.irregular or self.packed

    def micro_batches(self, replicas: int) -> int:
        """How many micro-batches each data-parallel replica runs in a step."""
        return max(1, self.batch // replicas // self.micro_batch)


@dataclass(frozen=True)
class Optimizer:
    """`sgd` and `adam` add the decay to the gradient; `adamw`, `lamb` and `muon` keep it apart.

    `implementation` is how the framework computes the update: a `loop` over the parameters, the
    multi-tensor kernels of `foreach`, one `fused` kernel, or its `default` for the device.
    With a `state_bits` of 8, AdamW keeps its large moments as 8-bit codes with a scale per block.
    """

    kind: str = "adamw"
    betas: tuple[float, float] = (0.9, 0.95)
    epsilon: float = 1e-6
    momentum: float = 0.0
    weight_decay: float = 0.1
    decay_vectors: bool = False
    implementation: str = "default"
    state_bits: int = 32

    def __post_init__(self) -> None:
        require_choice("Optimizer.kind", self.kind, tuple(RULES))
        choices = ("default", "loop", "foreach", "fused")
        require_choice("Optimizer.implementation", self.implementation, choices)
        object.__setattr__(self, "betas", tuple(self.betas))
        require(
            len(self.betas) == 2 and all(0 < beta < 1 for beta in self.betas),
            f"Optimizer.betas must be two numbers between 0 and 1, not {self.betas}",
        )
        require(self.epsilon > 0, "Optimizer.epsilon must be above 0")
        require(self.momentum >= 0 and self.weight_decay >= 0, "momentum and decay must be >= 0")
        require(
            self.state_bits == 32 or (self.state_bits, self.kind) == (8, "adamw"),
            f"Optimizer.state_bits must be 32, or 8 for adamw, not {self.state_bits!r}",
        )

    @property
    def rule(self) -> Rule:
        return RULES[self.kind](self)

    def slots(self, parameter: Parameter) -> dict[str, Shape]:
        """The state that is kept for a parameter. One that is not trained has none."""
        return self.rule.slots(parameter) if parameter.trains else {}

    def decay(self, parameter: Parameter) -> float:
        """The weight decay of a parameter. Biases and norms have none, unless `decay_vectors`."""
        return self.weight_decay if parameter.decays or self.decay_vectors else 0.0


@dataclass(frozen=True)
class Schedule:
    """The learning-rate schedule, of one of three kinds.

    cosine:    rises to `rate` over `after` steps, then falls to zero at step `total`.
    piecewise: `rate`, times `factor` once `after` steps are done.
    step:      `rate`, times `factor` again after every `after` steps.
    """

    kind: str = "cosine"
    rate: float = 3e-3
    after: int = 2
    total: int = 24
    factor: float = 0.9

    def __post_init__(self) -> None:
        require_choice("Schedule.kind", self.kind, ("cosine", "piecewise", "step"))
        require_counts(self, "after", "total")
        require(self.rate > 0 and self.factor > 0, "Schedule.rate and factor must be above 0")
        require(self.kind != "cosine" or self.total > self.after, "the warm-up outlasts the run")

    def at(self, done: int) -> float:
        """The learning rate once `done` steps are done."""
        if self.kind == "piecewise":
            return self.rate * (self.factor if done >= self.after else 1)
        if self.kind == "step":
            return self.rate * self.factor ** (done // self.after)
        if done < self.after:
            return self.rate * (done + 1) / (self.after + 1)
        progress = (done - self.after) / (self.total - self.after)
        return self.rate * (1 + math.cos(math.pi * progress)) / 2


class LossScale:
    """How fp16 recipes scale the loss.

    The first step overflows by a wide margin and the next ones stay far from overflow, so every
    correct implementation skips the same step.
    """

    INITIAL = 2.0**30
    BACKOFF = 2.0**-22
    GROWTH = 2.0
    INTERVAL = 3


@dataclass(frozen=True)
class Recipe:
    """Everything that defines the training, apart from the framework and the layout."""

    model: Model = Model()
    data: Data = Data()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    clip: float | None = 1.0
    precision: str = "fp32"
    recompute: bool = False
    seed: int = 0
    trained: tuple[str, ...] = ("*",)  # patterns of parameters' names. All others are frozen
    average: float | None = None  # the decay of a moving average of the weights, if one is kept
    loss_parallel: bool = False  # each TP rank computes the loss from its part of the vocabulary
    compile: bool = False  # the blocks go through `torch.compile` or `paddle.jit.to_static`
    float8: str | None = None  # the linear layers multiply in float8, with scales of this kind

    def __post_init__(self) -> None:
        require_choice("Recipe.precision", self.precision, ("fp32", "bf16", "fp16"))
        if self.float8 is not None:
            require_choice("Recipe.float8", self.float8, ("tensorwise", "rowwise"))
        require_counts(self, "seed", least=0)
        require(self.seed <= MAX_SEED, f"the seed must be at most {MAX_SEED}")
        require(self.clip is None or self.clip > 0, "Recipe.clip must be above 0, or None")
        require(self.average is None or 0 < self.average < 1, "Recipe.average must be in (0, 1)")
        trained = (self.trained,) if isinstance(vars(self)["trained"], str) else self.trained
        object.__setattr__(self, "trained", tuple(trained))
        require(self.trained, "Recipe.trained is empty, which would freeze everything")
        for pattern in set(self.trained) - {"*"}:
            matches = (row.trains and fnmatchcase(n, pattern) for n, row in self.parameters.items())
            require(any(matches), f"Recipe.trained: no parameter's name matches {pattern!r}")

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """The model's parameters and buffers, by name. Only a library knows those of its models."""
        if self.model.config:
            return {}
        return {
            name: row
            if any(fnmatchcase(name, pattern) for pattern in self.trained)
            else row._replace(trains=False)
            for name, row in family_of(self.model).parameters.items()
        }

    @cached_property
    def averages(self) -> dict[str, Parameter]:
        """The averaged copy of each parameter, under a name of its own."""
        rows = self.parameters.values() if self.average else ()
        copies = (row._replace(name=AVERAGE + row.name, trains=False) for row in rows)
        return {row.name: row for row in copies if not row.is_buffer}

    @property
    def has_experts(self) -> bool:
        return any(row.is_expert for row in self.parameters.values())

    @property
    def has_optimizer_state(self) -> bool:
        return any(map(self.optimizer.slots, self.parameters.values()))

    @property
    def is_quantized(self) -> bool:
        return bool(self.float8) or self.optimizer.state_bits == 8

    def __getstate__(self) -> dict[str, Any]:
        """Leave the cached tables out of what is sent to each rank."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def with_model(self, **changes: Any) -> Recipe:
        return replace(self, model=replace(self.model, **changes))

    def without_dropout(self) -> Recipe:
        return self.with_model(dropout=0.0)

    def without_quantization(self) -> Recipe:
        return replace(self, float8=None, optimizer=replace(self.optimizer, state_bits=32))

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Recipe:
        """The inverse of `dataclasses.asdict`."""
        parts = {"model": Model, "data": Data, "optimizer": Optimizer, "schedule": Schedule}
        return cls(**{**values, **{name: part(**values[name]) for name, part in parts.items()}})
