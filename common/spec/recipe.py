"""What is trained. The defaults make every piece of training state matter to the loss."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from sameloss.common.errors import require, require_choice, require_counts
from sameloss.common.models import FAMILIES, family_of
from sameloss.common.models.table import Parameter
from sameloss.common.optimizers import RULES
from sameloss.common.optimizers.rule import Rule

MAX_SEED = 2**31 - 1


@dataclass(frozen=True)
class Model:
    """A causal transformer with fused QKV and tied embeddings. `common/models` has the families."""

    family: str = "gpt"
    vocabulary: int = 67
    hidden: int = 32
    layers: int = 4
    heads: int = 4
    queries_per_key: int = 1
    length: int = 8
    dropout: float = 0.1

    def __post_init__(self) -> None:
        require_choice("Model.family", self.family, tuple(FAMILIES))
        require_counts(self, "vocabulary", "hidden", "layers", "heads", "queries_per_key", "length")
        require(0 <= self.dropout < 1, f"Model.dropout must be in [0, 1), not {self.dropout}")
        require(
            self.hidden % self.heads == 0,
            f"{self.heads} heads do not divide the hidden size {self.hidden}",
        )
        require(
            self.heads % self.queries_per_key == 0,
            f"{self.queries_per_key} queries per key do not divide {self.heads} heads",
        )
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
    token ids to cut the samples from, in place of random ones.
    """

    samples: int = 24
    batch: int = 8
    micro_batch: int = 2
    irregular: bool = False
    tokens: str | None = None

    def __post_init__(self) -> None:
        require_counts(self, "samples", "batch", "micro_batch")

    def micro_batches(self, replicas: int) -> int:
        """How many micro-batches each data-parallel replica runs in a step."""
        return max(1, self.batch // replicas // self.micro_batch)


@dataclass(frozen=True)
class Optimizer:
    """`sgd` and `adam` add the decay to the gradient; `adamw` and `lamb` keep it apart.

    `implementation` is how the framework computes the update: a `loop` over the parameters, the
    multi-tensor kernels of `foreach`, one `fused` kernel, or its `default` for the device.
    """

    kind: str = "adamw"
    betas: tuple[float, float] = (0.9, 0.95)
    epsilon: float = 1e-6
    momentum: float = 0.0
    weight_decay: float = 0.1
    decay_vectors: bool = False
    implementation: str = "default"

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

    @property
    def rule(self) -> Rule:
        return RULES[self.kind](self)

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

    def __post_init__(self) -> None:
        require_choice("Recipe.precision", self.precision, ("fp32", "bf16", "fp16"))
        require_counts(self, "seed", least=0)
        require(self.seed <= MAX_SEED, f"the seed must be at most {MAX_SEED}")
        require(self.clip is None or self.clip > 0, "Recipe.clip must be above 0, or None")

    @property
    def parameters(self) -> dict[str, Parameter]:
        return family_of(self.model).parameters

    @property
    def has_optimizer_state(self) -> bool:
        return any(map(self.optimizer.rule.slots, self.parameters.values()))

    def with_model(self, **changes: Any) -> Recipe:
        return replace(self, model=replace(self.model, **changes))

    def without_dropout(self) -> Recipe:
        return self.with_model(dropout=0.0)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Recipe:
        """The inverse of `dataclasses.asdict`."""
        parts = {"model": Model, "data": Data, "optimizer": Optimizer, "schedule": Schedule}
        return cls(**{**fields, **{name: part(**fields[name]) for name, part in parts.items()}})
